//! What runs on the node, and so what ought to be there after a round.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::plan::{Owner, Plan};
use crate::manifests::{
    KVM, OPEN_KVM, asking_for, claim_of_kind, labelled, pod, unprivileged, using_kind, with,
    workload,
};
use crate::writers::{VOLUMES, Writers};
use crate::{Lab, Namespace, vendor};

/// The app whose pod asks to be restarted after each boot.
pub const LABELLED: &str = "web";
pub const VENDOR_UNIT: &str = "vendor";
/// The vendor's plugins that start with the node.
pub const PLUGINS: [&str; 2] = ["gadget", "storage"];

/// A pod that comes and goes, with a claim of the same name.
struct Guest {
    name: String,
    owner: Owner,
    /// Where it keeps its name, once that write has been acknowledged.
    file: Option<&'static str>,
    has_written: bool,
}

pub struct Load<'a> {
    pub namespace: &'a Namespace<'a>,
    pub has_relight: bool,
    pub writers: Writers<'a>,
    /// The objects of the apps that stay.
    residents: Vec<Value>,
    guests: Vec<Guest>,
    arrivals: u32,
    /// The claims that ought to exist, with their sizes in MiB.
    pub claims: BTreeMap<String, u64>,
}

impl<'a> Load<'a> {
    pub fn start(namespace: &'a Namespace<'a>, has_relight: bool) -> Result<Self> {
        vendor::enable(
            namespace.lab,
            VENDOR_UNIT,
            &[vendor::device(PLUGINS[0]), vendor::csi(PLUGINS[1])],
        )?;
        let mut residents = vec![
            workload("Deployment", &labelled(pod(LABELLED)), 1),
            // Its label must not cost it its life.
            labelled(pod("bare")),
            workload("Deployment", &asking_for(pod("gadget"), "example.com/gadget"), 1),
        ];
        if has_relight && Lab::why_no_kvm().is_none() {
            residents.push(unprivileged(using_kvm(pod("vm"))));
        }
        namespace.apply(&residents)?;
        let (writers, claims) = if has_relight {
            let claims = VOLUMES.map(|(kind, size, _)| (format!("{kind}-db-0"), size));
            (Writers::start(namespace)?, claims.into())
        } else {
            (Writers::on_host_path(namespace)?, BTreeMap::new())
        };
        let mut this = Self {
            namespace,
            has_relight,
            writers,
            residents,
            guests: Vec::new(),
            arrivals: 0,
            claims,
        };
        this.arrive(("ext4", Owner::Nobody))?;
        Ok(this)
    }

    /// The apps that ought to have one Ready pod each.
    pub fn apps(&self) -> Vec<&str> {
        let residents = self.residents.iter().filter_map(|app| app["metadata"]["name"].as_str());
        residents.chain(["db"]).chain(self.guests.iter().map(|guest| guest.name.as_str())).collect()
    }

    pub fn arrive(&mut self, (kind, owner): (&str, Owner)) -> Result<()> {
        self.arrivals += 1;
        let name = format!("guest{}", self.arrivals);
        let (mut pod, mut objects, mut file) = (pod(&name), Vec::new(), None);
        if self.has_relight {
            let (_, size, _) =
                VOLUMES.iter().find(|volume| volume.0 == kind).context("no such kind")?;
            self.claims.insert(name.clone(), *size);
            objects.push(claim_of_kind(&name, kind, *size));
            pod = using_kind(pod, &name, kind);
            file = Some(if kind == "block" { "/dev/data" } else { "/data/name" });
            if owner == Owner::VmDeployment && Lab::why_no_kvm().is_none() {
                pod = using_kvm(pod);
            }
        }
        objects.push(if owner == Owner::Nobody { pod } else { workload("Deployment", &pod, 1) });
        self.guests.push(Guest { name, owner, file, has_written: false });
        self.namespace.apply(&objects)
    }

    /// Deletes the newest guest, or the oldest.
    pub fn leave(&mut self, newest: bool, force: bool) -> Result<()> {
        let guest = if newest { self.guests.pop() } else { self.guests.drain(..1).next() };
        let Guest { name, owner, .. } = guest.context("no guest is left")?;
        let kind = if owner == Owner::Nobody { "pod" } else { "deployment" };
        let claim = self.claims.remove(&name).map(|_| format!(" pvc/{name}")).unwrap_or_default();
        self.namespace.kubectl(&format!("delete --wait=false {kind}/{name}{claim}"))?;
        if force {
            self.namespace.kubectl(&format!("delete --force --wait=false pods -l app={name}"))?;
        }
        Ok(())
    }

    pub fn grow(&mut self, plan: &Plan) -> Result<()> {
        let Some(name) = plan.grows.map(|kind| format!("{kind}-db-0")) else { return Ok(()) };
        let Some(size) = self.claims.get_mut(&name) else { return Ok(()) };
        *size += 8;
        let patch = json!({"spec": {"resources": {"requests": {"storage": format!("{size}Mi")}}}});
        self.namespace.kubectl(&format!("patch pvc {name} -p {patch}")).map(drop)
    }

    /// Fails unless the writers' pod sees its volumes as large as they were asked to be.
    pub fn check_sizes(&self) -> Result<()> {
        // XFS keeps 64 MiB for its log.
        let sizes = [
            ("xfs-db-0", "$(stat -fc '%b * %S' /xfs) + (64 << 20)"),
            ("block-db-0", "$(blockdev --getsize64 /dev/block-log)"),
        ];
        let tests = sizes.iter().filter_map(|(claim, size)| {
            Some(format!(
                "echo {claim} has $(({size})); test $((({size}) >> 20)) = {}\n",
                self.claims.get(*claim)?
            ))
        });
        self.namespace.exec("db-0", &tests.collect::<String>()).map(drop)
    }

    /// Has each new guest write its name, and fails if an older one has lost its own.
    pub fn check_guests(&mut self) -> Result<()> {
        for Guest { name, owner, file, has_written } in &mut self.guests {
            let Some(file) = file else { continue };
            let pod = match owner {
                Owner::Nobody => name.clone(),
                _ => format!("deployment/{name}"),
            };
            if *has_written {
                let found =
                    self.namespace.exec(&pod, &format!("head -c {} {file} || true", name.len()))?;
                ensure!(found == *name, "{name} finds {found:?} in its volume");
            } else {
                self.namespace.exec(&pod, &format!("printf {name} | dd of={file} conv=fsync"))?;
                *has_written = true;
            }
        }
        Ok(())
    }
}

/// A pod that runs only if it can open the device.
fn using_kvm(pod: Value) -> Value {
    let script = format!("{OPEN_KVM} || exit; trap exit TERM; sleep 2000000 & wait");
    with(asking_for(pod, KVM), "spec.containers.0.command", json!(["sh", "-c", script]))
}
