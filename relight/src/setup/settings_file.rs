//! Adds a distribution's settings to `relight.env`, and takes them out again.
//!
//! The file belongs to the operator. A key that it has already is never set again. A line is removed
//! only if it is still exactly as `setup` wrote it, with the comment that marks it.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use clap::ValueEnum;
use common::disk::durable::{self, missing_is_fine};
use common::disk::small_file;
use common::settings::UsageError;
use common::settings::file::{self, Assignment};

use super::steps::{StepResult, Steps};
use crate::cli::Distribution;
use crate::host::Host;
use crate::settings;

/// Later releases have to recognise this mark, so another form of line needs another number.
const MARK: &str = "# relight setup, format 1";
const SIZE_LIMIT: u64 = 64 << 10;

/// Adds the settings that the file lacks, and returns whether there were any.
pub fn add(host: &Host, distribution: Distribution, steps: &mut Steps) -> anyhow::Result<bool> {
    let path = settings::path(host, settings::SHARED);
    let object = path.display().to_string();
    let text = file::read(&path)?.unwrap_or_default();
    let mut present = Vec::new();
    for (number, line) in file::parse(&text) {
        present.push(line.map_err(|why| UsageError(format!("{object}:{number}: {why}")))?);
    }

    let mut missing = Vec::new();
    for wanted in distribution.settings() {
        match present.iter().rfind(|line| line.key == wanted.key) {
            None => missing.push(wanted),
            Some(line) if *line == wanted => {}
            Some(Assignment { key, value }) => {
                let detail = format!("kept {key}={value}; {distribution} has {}", wanted.value);
                steps.note(&object, StepResult::Skipped, &detail);
            }
        }
    }
    if missing.is_empty() {
        steps.note(
            &object,
            StepResult::Unchanged,
            &format!("{distribution} needs no more settings"),
        );
        return Ok(false);
    }

    let mut file = Editable::open(path)?;
    if !file.text.is_empty() && !file.text.ends_with('\n') {
        file.text.push('\n');
    }
    file.text.extend(missing.iter().map(|setting| marked_line(*setting) + "\n"));
    let keys: Vec<_> = missing.iter().map(|setting| setting.key).collect();
    steps.change(&object, &format!("set {}", keys.join(", ")), || file.save())?;
    Ok(true)
}

pub fn remove(host: &Host, steps: &mut Steps) -> anyhow::Result<()> {
    let path = settings::path(host, settings::SHARED);
    let object = path.display().to_string();
    let presets = Distribution::value_variants().iter().flat_map(|it| it.settings());
    let ours: Vec<_> = presets.map(marked_line).collect();
    let is_ours = |line: &str| ours.iter().any(|it| it == line.trim_end());

    if !file::read(&path)?.unwrap_or_default().lines().any(is_ours) {
        steps.note(&object, StepResult::Unchanged, "it has no line that setup wrote");
        return Ok(());
    }
    let mut file = Editable::open(path)?;
    file.text = file.text.split_inclusive('\n').filter(|line| !is_ours(line)).collect();
    Ok(steps.change(&object, "remove the lines that setup wrote", || file.save())?)
}

fn marked_line(Assignment { key, value }: Assignment<'_>) -> String {
    format!("{key}={value}  {MARK}")
}

/// The file as it is on the disk, so that the operator's lines stay the same to the byte.
struct Editable {
    path: PathBuf,
    text: String,
    is_link: bool,
}

impl Editable {
    fn open(path: PathBuf) -> anyhow::Result<Self> {
        let is_link = path.is_symlink();
        let path = if is_link { fs_err::canonicalize(path)? } else { path };
        let content = missing_is_fine(small_file::read(&path, SIZE_LIMIT))?.unwrap_or_default();
        let text = String::from_utf8(content).map_err(|_| {
            UsageError(format!("cannot edit {}; save it as UTF-8 first", path.display()))
        })?;
        Ok(Self { path, text, is_link })
    }

    fn save(&self) -> std::io::Result<()> {
        let folder = durable::parent(&self.path);
        // The daemons take a file that has become empty for one that a power cut has torn.
        if self.text.is_empty() && !self.is_link {
            fs_err::remove_file(&self.path)?;
            return durable::sync(folder);
        }
        let before = missing_is_fine(fs_err::metadata(&self.path))?;
        let mode = before.map_or(Permissions::from_mode(0o644), |file| file.permissions());
        durable::create_folder(folder, 0o755)?;
        durable::write(
            &self.path,
            if self.text.is_empty() { "\n" } else { &self.text }.as_bytes(),
        )?;
        fs_err::set_permissions(&self.path, mode)
    }
}
