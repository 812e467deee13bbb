//! Builds random pod folders. A file's name ends in `.keep` if it must survive, and otherwise in `.dies`.

use std::ffi::OsString;
use std::io::Write;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use fastrand::Rng;
use rustix::fs::{Mode, OFlags, mkdirat, openat};
use rustix::mount::{self, MountFlags, MountPropagationFlags};

const ODD: [&[u8]; 8] =
    [b"plain", b"a b", b"new\nline", b"-rf", b"\xff\xfe", b"back\\040slash", b"mount", b"..."];

pub struct Builder {
    pub rng: Rng,
    pub root: PathBuf,
    count: usize,
    /// Folders in emptyDirs, on which a mount may appear later.
    pub scratch: Vec<PathBuf>,
}

/// What must become of a pod's folder.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Expected {
    Goes,
    GoesWithUnmount,
    Stays,
}

impl Builder {
    pub fn new(seed: u64, root: &Path) -> Self {
        Self { rng: Rng::with_seed(seed), root: root.into(), count: 0, scratch: Vec::new() }
    }

    pub fn pod(&mut self, pod: &Path, is_orphan: bool) -> Result<Expected> {
        let own = if is_orphan { "dies" } else { "keep" };
        self.fill(&pod.join("containers/main"), own)?;
        fs_err::write(pod.join("etc-hosts"), "hosts")?;
        let mut expected = if is_orphan { Expected::Goes } else { Expected::Stays };
        for _ in 0..self.rng.usize(1..6) {
            let name = self.name("v");
            let volume =
                |plugin: &str| pod.join(format!("volumes/kubernetes.io~{plugin}")).join(&name);
            let subpath = pod.join("volume-subpaths").join(&name).join("main/0");
            let persistent = [volume("nfs"), volume("csi").join("mount"), subpath.clone()];
            let persistent = &persistent[self.rng.usize(..3)];
            match self.rng.usize(..24) {
                0..5 => {
                    self.fill(&volume("empty-dir"), own)?;
                    self.scratch.push(volume("empty-dir"));
                }
                5..9 => self.fill(persistent, "keep")?,
                9 => fs_err::create_dir_all(persistent.join("only/folders"))?,
                10 => write(&subpath, "")?,
                11 => write(&volume("csi").join("vol_data.json"), "")?,
                12 => self.fill(&pod.join(&name), "keep")?,
                13 => link(&self.outside()?, persistent)?,
                14 => link(&self.outside()?, &volume("secret"))?,
                15 => link(
                    &self.outside()?,
                    &pod.join("volumeDevices/kubernetes.io~csi").join(&name),
                )?,
                16 | 17 => {
                    let point = if self.rng.bool() {
                        persistent.clone()
                    } else {
                        volume("empty-dir").join("in")
                    };
                    bind(&self.outside()?, &point)?;
                    expected = expected.max(Expected::GoesWithUnmount);
                }
                18 => {
                    tmpfs(persistent)?;
                    self.fill(persistent, "keep")?;
                    expected = Expected::Stays;
                }
                19 => {
                    self.fill(&volume("empty-dir"), "keep")?;
                    bind(&volume("empty-dir"), &self.root.join(self.name_of("borrowed")))?;
                    expected = Expected::Stays;
                }
                20 => {
                    write(&volume("csi").join("vol_data.json"), r#"{"driverName":"absent"}"#)?;
                    bind(&self.outside()?, &volume("csi").join("mount"))?;
                    expected = Expected::Stays;
                }
                21 | 22 => {
                    tmpfs(&volume("empty-dir"))?;
                    self.fill(&volume("empty-dir"), own)?;
                    bind(&volume("empty-dir"), &subpath)?;
                    bind(&self.outside()?, &volume("empty-dir").join("in"))?;
                    expected = expected.max(Expected::GoesWithUnmount);
                }
                _ => {
                    // Unmounting the pod's copy of the inner mount would unmount the original too.
                    let source = self.outside()?;
                    bind(&source, &source)?;
                    mount::mount_change(&source, MountPropagationFlags::SHARED)?;
                    bind(&source, persistent)?;
                    tmpfs(&source.join("disk"))?;
                    self.fill(&source.join("disk"), "keep")?;
                    expected = Expected::Stays;
                }
            }
        }
        Ok(expected)
    }

    /// A new folder of somebody's data, on the same filesystem as the pods.
    pub fn outside(&mut self) -> Result<PathBuf> {
        let folder = self.root.join("outside").join(self.name("data"));
        write(&folder.join("file.keep"), "somebody's")?;
        Ok(folder)
    }

    fn fill(&mut self, folder: &Path, ending: &str) -> Result<()> {
        fs_err::create_dir_all(folder)?;
        if self.rng.bool() {
            link(&self.outside()?, &folder.join(self.name(ending)))?;
        }
        // Now and then deeper than any path can say.
        let depth = if self.rng.usize(..25) == 0 { 900 } else { self.rng.usize(..3) };
        let mut here = rustix::fs::open(folder, OFlags::DIRECTORY, Mode::empty())?;
        for level in 0..=depth {
            if level == 0 || level == depth {
                let flags = OFlags::CREATE | OFlags::WRONLY;
                let file = openat(&here, self.name(ending), flags, Mode::RUSR)?;
                std::fs::File::from(file).write_all(&vec![b'x'; self.rng.usize(..99)])?;
            }
            mkdirat(&here, "deep", Mode::RWXU)?;
            here = openat(&here, "deep", OFlags::DIRECTORY, Mode::empty())?;
        }
        Ok(())
    }

    fn name(&mut self, ending: &str) -> OsString {
        self.count += 1;
        let start = ODD[self.rng.usize(..ODD.len())];
        OsString::from_vec([start, self.name_of(ending).as_bytes()].concat())
    }

    fn name_of(&self, ending: &str) -> String {
        format!("{}.{ending}", self.count)
    }
}

pub fn bind(source: &Path, point: &Path) -> Result<()> {
    fs_err::create_dir_all(point)?;
    Ok(mount::mount_bind(source, point)?)
}

fn tmpfs(point: &Path) -> Result<()> {
    fs_err::create_dir_all(point)?;
    Ok(mount::mount("trial", point, "tmpfs", MountFlags::empty(), None)?)
}

fn write(path: &Path, content: &str) -> Result<()> {
    fs_err::create_dir_all(common::disk::durable::parent(path))?;
    Ok(fs_err::write(path, content)?)
}

fn link(target: &Path, path: &Path) -> Result<()> {
    fs_err::create_dir_all(common::disk::durable::parent(path))?;
    Ok(fs_err::os::unix::fs::symlink(target, path)?)
}
