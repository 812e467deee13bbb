//! plugin-watcher.

use anyhow::{Result, ensure};
use relight_lab::Namespace;

crate::runner::tests! {
    OnNode: a_dead_socket_troubles_a_stock_kubelet_and_is_gone_before_ours_starts;
}

const DEAD: &str = "/var/lib/kubelet/plugins_registry/vendor/gone.sock";

fn a_dead_socket_troubles_a_stock_kubelet_and_is_gone_before_ours_starts(
    Namespace { lab, .. }: &Namespace<'_>,
) -> Result<()> {
    lab.cut()?;
    lab.on_disk(&format!("mkdir -p $(dirname .{DEAD}); perl -MIO::Socket::UNIX -e 'IO::Socket::UNIX->new(Local => \".{DEAD}\") or die'"))?;
    lab.boot_without(&["plugin-watcher"])?;
    lab.await_log("kubelet", "gone.sock")?;
    lab.try_sh("plugin-watcher status")?.expect(3, "gone.sock")?;

    lab.cut()?;
    lab.boot()?;
    lab.await_log("kubelet", "local.csi.relight.dev")?;
    lab.sh(&format!("test ! -e {DEAD}"))?;
    ensure!(!lab.journal("kubelet")?.contains("gone.sock"), "the kubelet saw the socket");
    lab.await_node()
}
