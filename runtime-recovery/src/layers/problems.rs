//! What an operator is told of a layer.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::path::Path;

use common::problem::Problem;
use common::text;

use super::catalog::Origin;
use super::check::Cause;
use super::files::MOST_REPAIRS;
use super::record::Record;
use crate::code::Code;
use crate::containerd::Image;
use crate::content::{Blobs, Layer};

const CTR: &str = "ctr --namespace k8s.io --address";

/// The layer that a message is about.
pub struct Subject<'a> {
    pub name: &'a str,
    pub origin: &'a Origin,
    pub socket: &'a Path,
}

impl Subject<'_> {
    pub fn mended(&self, damage: &str, aside: &Path) -> Problem {
        let message = format!(
            "A layer of {} was damaged ({damage}), and was unpacked again. Its old files are in {}.",
            self.images(),
            aside.display()
        );
        Problem::repaired(Code::LayerDamaged, self.name, message)
    }

    pub fn would_be_mended(&self, damage: &str) -> Problem {
        self.damaged(damage, "This is a dry run", "Without --dry-run, it would be unpacked again.")
    }

    pub fn mended_too_often(&self, damage: &str, folder: &Path) -> Problem {
        let why = format!("It was mended {MOST_REPAIRS} times before");
        let folders = folder.with_file_name("damaged-*");
        let remedy =
            format!("Check the disk. To allow another repair, remove {}.", folders.display());
        self.damaged(damage, why, remedy).with_command("runtime-recovery run --once")
    }

    /// A layer that could not be mended, or with no `damage`, one that could not be checked.
    pub fn without_copy(&self, damage: Option<&str>, cause: &Cause) -> Problem {
        let ctr = format!("{CTR} {}", text::shell_word(self.socket.display()));
        let image = text::shell_word(self.origin.names().first().unwrap_or(&""));
        // A pull would skip the blob, because the layer exists.
        let fetch = format!("{ctr} content fetch {image}");
        let (why, remedy, command) = match cause {
            Cause::NoBlob => (
                "Its blob is not on the node".into(),
                "Fetch or import the image again, and runtime-recovery does the rest.",
                fetch,
            ),
            Cause::BadBlob(digest) => (
                "Its blob is damaged or lost".into(),
                "Remove the blob and fetch or import the image again, and runtime-recovery does the rest.",
                format!("{ctr} content rm {} && {fetch}", text::shell_word(digest)),
            ),
            Cause::Failed(error) => (
                format!("The attempt failed ({error:#})"),
                "Fix that cause, and try again.",
                "runtime-recovery run --once".into(),
            ),
        };
        let problem = match damage {
            Some(damage) => self.damaged(damage, why, remedy),
            None => {
                let message = format!(
                    "A layer of {} may be damaged. {why}, so it was not checked.",
                    self.images()
                );
                Problem::warning(Code::LayerNotChecked, self.name, message, remedy)
            }
        };
        problem.with_command(command)
    }

    fn damaged(&self, damage: &str, why: impl Display, remedy: impl Display) -> Problem {
        let message = format!(
            "A layer of {} is damaged ({damage}), so its containers fail or run on wrong files. {why}, so it was not mended.",
            self.images()
        );
        Problem::error(Code::LayerDamaged, self.name, message, remedy)
    }

    fn images(&self) -> String {
        text::brief(&self.origin.names().join(", "))
    }
}

/// The images whose layers are unknown, and so cannot be checked.
pub fn unreadable_images(blobs: &Blobs, images: &[Image]) -> Vec<Problem> {
    let (why, remedy) =
        ("its manifest is missing or damaged", "Remove the image, and pull or import it again.");
    not_checked(images, why, remedy, |image| blobs.manifests(&image.target).is_empty())
}

/// The images that have no blob for a layer against which nothing speaks.
pub fn discarded_images(
    blobs: &Blobs,
    images: &[Image],
    stored: &BTreeSet<String>,
    record: &Record,
) -> Vec<Problem> {
    let lacks_blob = |layer: &Layer| {
        let entry = record.layers.get(&layer.chain_id);
        entry.is_some_and(|it| !it.has_problem()) && !stored.contains(&layer.blob.digest)
    };
    let remedy = "To check it, get them with `ctr -n k8s.io content fetch IMAGE` first.";
    not_checked(images, "its blobs were discarded", remedy, |image| {
        blobs.manifests(&image.target).iter().flat_map(|it| &it.layers).any(lacks_blob)
    })
}

fn not_checked(
    images: &[Image],
    why: &str,
    remedy: &str,
    applies: impl Fn(&Image) -> bool,
) -> Vec<Problem> {
    let problem = |Image { name, .. }: &Image| {
        let message = format!("The image {name} was not checked, because {why}.");
        Problem::warning(Code::LayerNotChecked, name, message, remedy)
    };
    // CRI lists each image under its ID too.
    images.iter().filter(|it| !it.name.starts_with("sha256:") && applies(it)).map(problem).collect()
}
