//! Runs `csi-contract`, which has tests of its own, on two kernels.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use relight_lab::verdict::Skip;
use relight_lab::{Lab, Namespace, SCRIPT};

crate::runner::tests! {
    OnNode: holds_on_the_node;
    Alone: holds_on_a_kernel_with_project_quotas;
}

const SUITE: &str = env!("CARGO_BIN_EXE_csi-contract");

fn holds_on_the_node(Namespace { lab, .. }: &Namespace<'_>) -> Result<()> {
    lab.put(Path::new(SUITE), "/usr/bin/csi-contract")?;
    ensure!(Command::new(SCRIPT).args(["run", "csi-contract"]).status()?.success(), "see above");
    Ok(())
}

fn holds_on_a_kernel_with_project_quotas() -> Result<()> {
    ensure!(cfg!(target_arch = "x86_64"), Skip("the virtual machine is for x86-64 alone".into()));
    // Emulation is slow, so only what the node may have had to skip, and what differs between kernels.
    let script = r#"
        csi-contract quota::; csi-contract _errors; csi-contract volumes_made_at_once
        csi-contract ext4::it_; csi-contract ext4::grow; csi-contract block::it_keeps"#;
    let mut vm = Command::new(SCRIPT);
    vm.args(["vm", script, SUITE]).arg(Lab::stage()?.join("usr/bin/csi-plugin"));
    ensure!(vm.status()?.success(), "see above");
    Ok(())
}
