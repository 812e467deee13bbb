//! Setting a node up: its settings, then the credential for volumes, then the units.

use common::report::Report;
use common::settings::UsageError;
use common::systemd::Unit;

use super::steps::{Step, StepResult, Steps};
use super::{settings_file, volumes};
use crate::cli::{Distribution, SetupOptions};
use crate::daemon::{
    self, CLOCK_GUARD, CSI_PLUGIN, ETCD_RECOVERY, KVM_DEVICE_PLUGIN, RUNTIME_RECOVERY,
};
use crate::host::Host;
use crate::status;

pub fn apply(host: &Host, options: &SetupOptions) -> anyhow::Result<Report<Step>> {
    // All that can refuse the whole command comes before the first change.
    let distribution = options.distribution.map_or_else(|| Distribution::recognise(host), Ok)?;
    if let Some(path) = options.kubeconfig.as_ref().filter(|path| !path.exists()) {
        return Err(UsageError(format!("--kubeconfig: there is no {}", path.display())).into());
    }
    let installed = daemon::installed(host);
    let mut steps = Steps::new(options.dry_run);
    let (mut chosen, mut is_protected) = (Vec::new(), false);
    for &name in &installed {
        let unit = host.unit(name)?;
        is_protected |= !unit.is_off();
        match reason_to_skip(host, options, distribution, name, &unit) {
            Some(reason) => steps.note(name, StepResult::Skipped, reason),
            None => chosen.push((name, unit)),
        }
    }
    if chosen.is_empty() {
        steps
            .problems
            .extend((!is_protected).then(|| status::not_protected(!installed.is_empty())));
        return Ok(
            steps.into_report("There is no daemon to enable, so nothing was changed.".into())
        );
    }

    let has_new_settings = settings_file::add(host, distribution, &mut steps)?;
    let csi_plugin = chosen.iter().find(|(name, _)| *name == CSI_PLUGIN).map(|(_, unit)| unit);
    if csi_plugin.is_some() {
        volumes::make_credential(host, distribution, options.kubeconfig.clone(), &mut steps)?;
    }
    for (name, unit) in &chosen {
        start(host, name, unit, has_new_settings, &mut steps);
    }
    steps.flush_to_disk(host);

    let room = match csi_plugin {
        Some(unit) if options.dry_run && !unit.is_active() => volumes::describe_planned_pool(host)?,
        Some(_) => volumes::describe_pool(host, &mut steps),
        None => String::new(),
    };
    let verdict = match (options.dry_run, steps.has_errors()) {
        (true, _) => format!("This was a dry run for {distribution}, and nothing was changed."),
        (false, true) => format!("This {distribution} node is only partly set up."),
        (false, false) => format!("This {distribution} node is set up."),
    };
    Ok(steps.into_report(format!("{verdict} {room}").trim_end().into()))
}

fn reason_to_skip(
    host: &Host,
    options: &SetupOptions,
    distribution: Distribution,
    name: &str,
    unit: &Unit,
) -> Option<&'static str> {
    let has = |path| host.path(path).exists();
    if options.skip.iter().any(|skipped| skipped == name) {
        Some("--skip names it")
    } else if unit.load_state == "masked" {
        Some("its unit is masked")
    } else if unit.load_state == "not-found" {
        // `cargo install` brings an executable without its unit.
        Some("it has no unit; install its package")
    } else if unit.is_off() {
        match name {
            KVM_DEVICE_PLUGIN if !has("/dev/kvm") => Some("this node has no /dev/kvm"),
            CLOCK_GUARD if has("/run/systemd/container") => Some("this node has its host's clock"),
            ETCD_RECOVERY if distribution != Distribution::Kubeadm => {
                Some("this distribution keeps its own datastore")
            }
            RUNTIME_RECOVERY
                if has("/run/crio/crio.sock") && !has("/run/containerd/containerd.sock") =>
            {
                Some("this node runs CRI-O")
            }
            _ => None,
        }
    } else {
        None
    }
}

fn start(host: &Host, name: &str, unit: &Unit, has_new_settings: bool, steps: &mut Steps) {
    let needs_enabling = !(unit.starts_at_boot && unit.is_active());
    let needs_restart = unit.is_active() && has_new_settings;
    if needs_enabling {
        steps.run(host, name, &["systemctl", "enable", "--now", name], "it may not be running");
    }
    if needs_restart {
        steps.run(host, name, &["systemctl", "restart", name], "it may have its old settings");
    }
    if !needs_enabling && !needs_restart {
        steps.note(name, StepResult::Unchanged, "it is enabled and running");
    }
}
