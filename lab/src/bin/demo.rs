//! The program behind `make demo`. It creates the cluster, and runs [`relight_lab::demo`] on it.

use anyhow::{Context, Result};
use relight_lab::demo::{self, Narrator};
use relight_lab::{DAEMONS, Lab, Namespace, NodeKind};

fn main() -> Result<()> {
    let narrator = Narrator::new(true);
    narrator.step("Booting a one-node kubeadm cluster, with a kernel and a disk of its own");
    let lab = Lab::up(NodeKind::Machine)?;
    let show = || -> Result<()> {
        narrator.show(&lab.kubectl("get nodes -o wide")?);
        narrator.step("Installing Relight");
        lab.install()?;
        narrator.show(&lab.sh(&format!(
            "for unit in {}; do echo $unit is $(systemctl is-active $unit); done",
            DAEMONS.join(" ")
        ))?);
        demo::run(&Namespace::create(&lab, "demo")?, &narrator)
    };
    if let Err(error) = show() {
        let evidence = lab.save_evidence("demo").context(format!("{error:#}"))?;
        return Err(error
            .context(format!("the demo failed; the node's journal is in {}", evidence.display())));
    }
    narrator.step("The node recovered. Taking the lab down");
    Ok(())
}
