//! What a caller asks for, and the choice of a back end and a size for it. Nothing here touches the
//! disk.

use super::mount_flags::{self, MountFlags};
use crate::error::{Error, Result};
use crate::pool::{Backend, Filesystem, Record};
use crate::quantity::{self, MIB};

const DEFAULT_SIZE: u64 = 1024 * MIB;
/// mkfs.xfs refuses less.
const SMALLEST_XFS: u64 = 300 * MIB;
/// A much smaller ext4 is made without a journal, which it needs to survive a power cut.
const SMALLEST_EXT4: u64 = 16 * MIB;

pub const CANNOT_PREALLOCATE: &str =
    "the pool's filesystem cannot set space aside; put the pool on XFS or ext4";

/// The StorageClass parameter `backend`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum BackendChoice {
    #[default]
    Auto,
    Quota,
    Image,
    Directory,
}

/// The kind of volume that is wanted.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct VolumeRequest {
    pub choice: BackendChoice,
    /// `Filesystem::None` asks for raw block, and `None` for any filesystem.
    pub filesystem: Option<Filesystem>,
    pub flags: MountFlags,
}

/// What this node can do.
#[derive(Clone, Copy, Debug, Default)]
pub struct NodeCapabilities {
    pub quotas: bool,
    /// The pool can set an image's space aside.
    pub preallocation: bool,
    pub mkfs_ext4: bool,
    pub mkfs_xfs: bool,
}

impl NodeCapabilities {
    #[cfg(test)]
    pub const IMAGES: Self =
        Self { quotas: false, preallocation: true, mkfs_ext4: true, mkfs_xfs: true };

    /// The error is `NoRoom`, so that the claim goes back to the scheduler, which may find another
    /// node.
    fn check_image(self, filesystem: Filesystem) -> Result<()> {
        let lack = match filesystem {
            _ if !self.preallocation => CANNOT_PREALLOCATE,
            Filesystem::Ext4 if !self.mkfs_ext4 => "this node has no mkfs.ext4; install e2fsprogs",
            Filesystem::Xfs if !self.mkfs_xfs => "this node has no mkfs.xfs; install xfsprogs",
            _ => return Ok(()),
        };
        Err(Error::NoRoom(lack.into()))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SizeRange {
    pub at_least: u64,
    pub at_most: Option<u64>,
}

/// The chosen back end, before a quota has its project.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BackendPlan {
    Quota,
    Image(Filesystem),
    Directory,
}

impl VolumeRequest {
    pub fn from_parameters<'a>(
        parameters: impl IntoIterator<Item = (&'a String, &'a String)>,
    ) -> Result<Self, String> {
        let mut request = Self::default();
        for (key, value) in parameters {
            match key.as_str() {
                "backend" => request.choice = parse_choice(value)?,
                "fsType" | "csi.storage.k8s.io/fstype" => {
                    request.require_filesystem(parse_filesystem(value)?)?
                }
                // What an external provisioner adds to say whom the volume is for.
                "csi.storage.k8s.io/pvc/name"
                | "csi.storage.k8s.io/pvc/namespace"
                | "csi.storage.k8s.io/pv/name" => {}
                _ => {
                    return Err(format!(
                        "the parameter {key:?} is unknown; there are backend and fsType"
                    ));
                }
            }
        }
        Ok(request)
    }

    /// Adds a filesystem to the request. Raw block overrides a class's filesystem, because one class
    /// serves both volume modes.
    pub fn require_filesystem(&mut self, filesystem: Option<Filesystem>) -> Result<(), String> {
        let Some(new) = filesystem else { return Ok(()) };
        if let Some(old) = self.filesystem.filter(|old| *old != new && new != Filesystem::None) {
            return Err(format!("a volume cannot be both {old} and {new}"));
        }
        self.filesystem = Some(new);
        Ok(())
    }

    pub fn plan(&self, range: SizeRange, node: NodeCapabilities) -> Result<(BackendPlan, u64)> {
        let fits_quota = self.check_for_folder(Some(Filesystem::Xfs));
        let plan = match self.choice {
            BackendChoice::Directory => {
                self.check_for_folder(None).map_err(Error::Invalid)?;
                BackendPlan::Directory
            }
            BackendChoice::Quota | BackendChoice::Auto if node.quotas && fits_quota.is_ok() => {
                BackendPlan::Quota
            }
            BackendChoice::Quota => {
                fits_quota.map_err(Error::Invalid)?;
                let why = "the quota back end needs a pool on XFS that is mounted with prjquota";
                return Err(Error::NoRoom(why.into()));
            }
            // XFS is preferred, because it can grow on any host, and ext4 only with CAP_SYS_RESOURCE.
            BackendChoice::Image | BackendChoice::Auto => {
                let filesystem = match self.filesystem {
                    Some(filesystem) => filesystem,
                    None if node.mkfs_xfs && range.choose(MIB)? >= SMALLEST_XFS => Filesystem::Xfs,
                    None if node.mkfs_xfs && !node.mkfs_ext4 => Filesystem::Xfs,
                    None => Filesystem::Ext4,
                };
                node.check_image(filesystem)?;
                BackendPlan::Image(filesystem)
            }
        };
        let smallest = match plan {
            BackendPlan::Image(Filesystem::Xfs) => SMALLEST_XFS,
            BackendPlan::Image(Filesystem::Ext4) => SMALLEST_EXT4,
            _ => MIB,
        };
        Ok((plan, range.choose(smallest)?))
    }

    /// The size of the largest volume of this kind that fits in `available` bytes.
    pub fn room(&self, available: u64, capabilities: NodeCapabilities) -> u64 {
        let everything = SizeRange { at_least: available, at_most: Some(available) };
        self.plan(everything, capabilities).map_or(0, |(_, size)| size)
    }

    /// Fails with the difference if the volume is not of the requested kind.
    pub fn check(&self, record: &Record) -> Result<(), String> {
        let backend = record.backend;
        let chosen = match self.choice {
            BackendChoice::Auto => true,
            BackendChoice::Quota => matches!(backend, Backend::Quota { .. }),
            BackendChoice::Image => backend.is_image(),
            BackendChoice::Directory => backend == Backend::Directory,
        };
        match backend {
            _ if !chosen => Err(format!("its back end is {backend}")),
            _ if backend.is_block() && self.filesystem != Some(Filesystem::None) => {
                Err("it is a raw block volume".into())
            }
            Backend::Image { filesystem } if self.filesystem.is_some_and(|it| it != filesystem) => {
                Err(format!("it holds an {filesystem} filesystem"))
            }
            Backend::Image { .. } => Ok(()),
            Backend::Quota { .. } => self.check_for_folder(Some(Filesystem::Xfs)),
            Backend::Directory => self.check_for_folder(None),
        }
    }

    /// `known_filesystem` is the filesystem that the folder is sure to be on.
    fn check_for_folder(&self, known_filesystem: Option<Filesystem>) -> Result<(), String> {
        let feature = match (self.filesystem, self.flags.filesystem.first()) {
            (Some(Filesystem::None), _) => "raw block".into(),
            (Some(wanted), _) if Some(wanted) != known_filesystem => format!("fsType {wanted}"),
            (_, Some(option)) => format!("the mount option {:?}", mount_flags::name(option)),
            (_, None) => return Ok(()),
        };
        Err(format!("{feature} needs the image back end"))
    }
}

impl SizeRange {
    pub fn at_least(bytes: u64) -> Self {
        Self { at_least: bytes, at_most: None }
    }

    pub fn contains(self, bytes: u64) -> bool {
        bytes >= self.at_least && self.at_most.is_none_or(|most| bytes <= most)
    }

    /// The size to make: whole MiB, and not under `smallest`.
    pub fn choose(self, smallest: u64) -> Result<u64> {
        let wanted = match self.at_least {
            0 => DEFAULT_SIZE.min(self.at_most.unwrap_or(u64::MAX) / MIB * MIB),
            bytes => bytes,
        };
        let size = wanted.max(smallest).checked_next_multiple_of(MIB);
        size.filter(|size| self.contains(*size) && i64::try_from(*size).is_ok()).ok_or_else(|| {
            let smallest = quantity::exact(smallest);
            Error::BadSize(format!(
                "no size is in the range asked for: sizes are whole MiB, and here from {smallest}"
            ))
        })
    }
}

fn parse_choice(text: &str) -> Result<BackendChoice, String> {
    text.trim().to_lowercase().parse().map_err(|_| {
        format!("the backend {text:?} is unknown; there are auto, quota, image and directory")
    })
}

pub fn parse_filesystem(text: &str) -> Result<Option<Filesystem>, String> {
    match text.trim().to_lowercase().as_str() {
        "" => Ok(None),
        "ext4" => Ok(Some(Filesystem::Ext4)),
        "xfs" => Ok(Some(Filesystem::Xfs)),
        _ => Err(format!("the fsType {text:?} is unknown; there are ext4 and xfs")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLAIN: NodeCapabilities = NodeCapabilities::IMAGES;
    const QUOTAS: NodeCapabilities = NodeCapabilities { quotas: true, ..PLAIN };

    fn plan(
        choice: BackendChoice,
        filesystem: Option<Filesystem>,
        mib: u64,
        capabilities: NodeCapabilities,
    ) -> Result<(BackendPlan, u64)> {
        let request = VolumeRequest { choice, filesystem, ..VolumeRequest::default() };
        request
            .plan(SizeRange::at_least(mib * MIB), capabilities)
            .map(|(plan, size)| (plan, size / MIB))
    }

    #[test]
    fn auto_is_a_quota_where_one_will_do_and_else_an_image_and_never_a_directory() {
        let auto = |filesystem, mib, capabilities| {
            plan(BackendChoice::Auto, filesystem, mib, capabilities).unwrap()
        };
        assert_eq!(auto(None, 1, QUOTAS), (BackendPlan::Quota, 1));
        assert_eq!(
            auto(Some(Filesystem::Ext4), 1, QUOTAS),
            (BackendPlan::Image(Filesystem::Ext4), 16)
        );
        assert_eq!(
            auto(Some(Filesystem::None), 1, QUOTAS),
            (BackendPlan::Image(Filesystem::None), 1)
        );
        assert_eq!(auto(None, 299, PLAIN), (BackendPlan::Image(Filesystem::Ext4), 299));
        assert_eq!(auto(None, 300, PLAIN), (BackendPlan::Image(Filesystem::Xfs), 300));
        assert_eq!(
            auto(Some(Filesystem::Xfs), 1, PLAIN),
            (BackendPlan::Image(Filesystem::Xfs), 300)
        );
        assert_eq!(
            auto(None, 300, NodeCapabilities { mkfs_xfs: false, ..PLAIN }),
            (BackendPlan::Image(Filesystem::Ext4), 300)
        );
    }

    #[test]
    fn a_back_end_that_was_named_is_never_swapped_for_another() {
        assert!(
            matches!(plan(BackendChoice::Quota, None, 1, PLAIN), Err(Error::NoRoom(_))),
            "another node may have it"
        );
        assert!(matches!(
            plan(BackendChoice::Quota, Some(Filesystem::Ext4), 1, QUOTAS),
            Err(Error::Invalid(_))
        ));
        assert!(matches!(
            plan(BackendChoice::Directory, Some(Filesystem::None), 1, QUOTAS),
            Err(Error::Invalid(_))
        ));
    }

    #[test]
    fn an_image_that_this_node_cannot_make_has_no_room() {
        let no_mkfs = NodeCapabilities { mkfs_ext4: false, mkfs_xfs: false, ..PLAIN };
        for (filesystem, capabilities) in [
            (None, NodeCapabilities { preallocation: false, ..PLAIN }),
            (Some(Filesystem::None), NodeCapabilities { preallocation: false, ..QUOTAS }),
            (None, no_mkfs),
            (Some(Filesystem::Xfs), NodeCapabilities { mkfs_xfs: false, ..PLAIN }),
            (Some(Filesystem::Ext4), NodeCapabilities { mkfs_ext4: false, ..PLAIN }),
        ] {
            assert!(matches!(
                plan(BackendChoice::Auto, filesystem, 300, capabilities),
                Err(Error::NoRoom(_))
            ));
            assert_eq!(
                VolumeRequest { filesystem, ..VolumeRequest::default() }
                    .room(1024 * MIB, capabilities),
                0
            );
        }
        assert!(plan(BackendChoice::Auto, Some(Filesystem::None), 1, no_mkfs).is_ok());
        assert!(plan(BackendChoice::Directory, None, 1, NodeCapabilities::default()).is_ok());
        let only_xfs =
            plan(BackendChoice::Auto, None, 1, NodeCapabilities { mkfs_ext4: false, ..PLAIN });
        assert_eq!(only_xfs.unwrap(), (BackendPlan::Image(Filesystem::Xfs), 300));
    }

    #[test]
    fn a_size_is_rounded_up_and_stays_in_its_range() {
        let choose = |at_least, at_most| SizeRange { at_least, at_most }.choose(MIB).ok();
        assert_eq!(choose(MIB + 1, None), Some(2 * MIB));
        assert_eq!(choose(0, None), Some(DEFAULT_SIZE));
        assert_eq!(choose(0, Some(5 * MIB + 1)), Some(5 * MIB));
        assert_eq!(choose(MIB + 1, Some(MIB + 2)), None);
        assert_eq!(choose(i64::MAX.cast_unsigned(), None), None);
    }
}
