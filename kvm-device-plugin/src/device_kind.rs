//! The devices that the plugin can offer.

use std::str::FromStr;

/// The list is closed, because only these are designed to be shared among unprivileged users.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Kvm,
    Tun,
    VhostNet,
    VhostVsock,
}

impl Kind {
    pub fn path(self) -> &'static str {
        match self {
            Self::Kvm => "/dev/kvm",
            Self::Tun => "/dev/net/tun",
            Self::VhostNet => "/dev/vhost-net",
            Self::VhostVsock => "/dev/vhost-vsock",
        }
    }

    /// The resource's name after the domain, which is KubeVirt's too.
    pub fn name(self) -> &'static str {
        self.path().rsplit('/').next().unwrap_or_default()
    }
}

impl FromStr for Kind {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut all = [Self::Kvm, Self::Tun, Self::VhostNet, Self::VhostVsock].into_iter();
        all.find(|kind| [kind.path(), kind.name()].contains(&text.trim()))
            .ok_or("there are /dev/vhost-net, /dev/net/tun and /dev/vhost-vsock")
    }
}
