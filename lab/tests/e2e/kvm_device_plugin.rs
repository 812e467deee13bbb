//! kvm-device-plugin.

use anyhow::{Result, anyhow, ensure};
use relight_lab::manifests::{self, KVM, OPEN_KVM};
use relight_lab::{Lab, Namespace};

use relight_lab::verdict::Skip;

crate::runner::tests! {
    OnNode: an_unprivileged_pod_opens_the_device_before_and_after_a_cut;
}

fn an_unprivileged_pod_opens_the_device_before_and_after_a_cut(
    namespace: &Namespace<'_>,
) -> Result<()> {
    Lab::why_no_kvm().map_or(Ok(()), |reason| Err(anyhow!(Skip(reason))))?;
    let lab = namespace.lab;
    let [vm, other] = ["vm", "other"].map(|name| manifests::unprivileged(manifests::pod(name)));
    namespace.apply(&[manifests::asking_for(vm, KVM), other])?;
    namespace.await_ready(2)?;
    namespace.exec("vm", OPEN_KVM)?;
    ensure!(namespace.exec("other", OPEN_KVM).is_err(), "a pod that did not ask has the device");

    lab.sh("sync -f /")?;
    lab.cut()?;
    lab.boot()?;
    namespace.await_ready(2)?;
    namespace.exec("vm", OPEN_KVM).map(drop)
}
