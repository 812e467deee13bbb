//! Snapshots of the public interface, so that it never changes by accident.
//!
//! `docs/reference.md` pins the verbs, flags and variables, and `interface.txt` all that programs read.

use std::collections::BTreeSet;
use std::process::Command;

use anyhow::{Result, ensure};
use relight_lab::manifests::{claim, labelled, mounting, pod, workload};
use relight_lab::{DAEMONS, Lab, Namespace, SCRIPT, command, wait};
use serde_json::Value;

crate::runner::tests! {
    OnNode: tables_json_metrics_and_log_fields_match_their_snapshot,
        a_closed_pipe_and_a_run_without_root_end_in_good_order;
    Beside: the_reference_matches_the_executables;
}

const ALERTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../packaging/alerts.yaml");

fn check_snapshot(path: &str, found: &str, how_to_update: &str) -> Result<()> {
    let mut diff = Command::new("diff");
    diff.current_dir(env!("CARGO_MANIFEST_DIR")).args(["-u", path, "-"]);
    let diff = command::attempt(&mut diff, format!("{found}\n").as_bytes())?;
    ensure!(
        diff.code == Some(0),
        "{}{}\nIf that breaks no documented use, {how_to_update}.",
        diff.stdout,
        diff.stderr
    );
    Ok(())
}

fn the_reference_matches_the_executables() -> Result<()> {
    let generator = Lab::stage()?.with_file_name("debug/relight-generate");
    for page in ["reference", "troubleshooting"] {
        let generated = command::run(Command::new(&generator).arg(page), b"")?;
        check_snapshot(&format!("../docs/{page}.md"), &generated, "run `make reference`")?;
    }
    Ok(())
}

fn fields(path: &str, value: &Value, found: &mut BTreeSet<String>) {
    match value {
        Value::Object(object) => {
            object.iter().for_each(|(key, it)| fields(&format!("{path}.{key}"), it, found))
        }
        Value::Array(array) => {
            found.insert(path.into());
            array
                .iter()
                .filter(|it| it.is_object())
                .for_each(|it| fields(&format!("{path}[]"), it, found));
        }
        _ => _ = found.insert(path.into()),
    }
}

fn tables_json_metrics_and_log_fields_match_their_snapshot(
    namespace: &Namespace<'_>,
) -> Result<()> {
    let lab = namespace.lab;
    for (port, daemon) in (9811..).zip(DAEMONS) {
        lab.sh(&format!(
            "echo RELIGHT_METRICS_ADDRESS=127.0.0.1:{port} >/etc/relight/{daemon}.env"
        ))?;
    }
    // Each daemon gets something to do, and to show. With or without KVM, the device plugin has one
    // device that works and one that the node lacks, which is the only problem here.
    lab.sh("echo RELIGHT_DEVICE=/dev/net/tun,/dev/vhost-net >>/etc/relight/kvm-device-plugin.env")?;
    namespace.apply(&[
        claim("data", "16Mi"),
        workload("Deployment", &labelled(mounting(pod("web"), "data")), 1),
    ])?;
    namespace.await_ready(1)?;
    lab.sh(r#": >/var/lib/kubelet/cpu_manager_state
              python3 -c 'import socket; socket.socket(socket.AF_UNIX).bind("/var/lib/kubelet/plugins_registry/dead")'"#)?;
    lab.power_cycle()?;
    lab.await_log("pod-recovery", "1 recovered")?;
    lab.import_image("interface")?;

    let mut found = BTreeSet::new();
    let mut add_report = |command: &str| -> Result<()> {
        let table = lab.try_sh(command)?.stdout;
        let header = table.lines().next().unwrap_or_default().split_whitespace();
        found.insert(format!("{command}: table {}", header.collect::<Vec<_>>().join(" ")));
        let json = serde_json::from_str(&lab.try_sh(&format!("{command} -o json"))?.stdout)?;
        fields(&format!("{command}: json "), &json, &mut found);
        // The other daemons may have a passing problem so soon after the boot.
        found.retain(|line| line.starts_with("kvm") || !line.contains(".problems[]"));
        Ok(())
    };
    add_report("orphan-reaper quarantine list")?;
    for daemon in DAEMONS {
        add_report(&format!("{daemon} status"))?;
    }
    let mut all = String::new();
    for (port, daemon) in (9811..).zip(DAEMONS) {
        lab.try_sh(&format!("{daemon} --help"))?.expect(0, "Examples:")?;
        let page = wait::until(&format!("{daemon} has made a pass"), || {
            let page = lab.sh(&format!("curl -sSf http://127.0.0.1:{port}/metrics"))? + "\n";
            let has = |name: &str, zero| {
                page.lines().any(|it| it.starts_with(name) && it.ends_with(" 0") == zero)
            };
            ensure!(
                has("relight_last_success", false) && has("relight_actions_total", false),
                "{page}"
            );
            ensure!(has("relight_problems", daemon != "kvm-device-plugin"), "{page}");
            Ok(page)
        })?;
        command::run(Command::new(SCRIPT).args(["promtool", "check", "metrics"]), page.as_bytes())?;
        all += &page;
        lab.try_sh(&format!("journalctl -b -u {daemon} -o json --output-fields RELIGHT_ACTION,RELIGHT_REASON,RELIGHT_OBJECT"))?
            .expect(0, "RELIGHT_ACTION")?
            .expect(0, "RELIGHT_REASON")?
            .expect(0, "RELIGHT_OBJECT")?;
    }
    for (name, labels) in all.lines().filter_map(|line| line.split_once('{')) {
        let labels: BTreeSet<_> =
            labels.split(',').filter_map(|it| Some(it.split_once('=')?.0)).collect();
        found.insert(format!("metric {name} {}", Vec::from_iter(labels).join(" ")));
    }
    check_snapshot(
        "tests/e2e/interface.txt",
        &Vec::from_iter(found).join("\n"),
        "add those lines",
    )?;

    command::run(Command::new(SCRIPT).args(["promtool", "check", "rules", ALERTS]), b"")?;
    let alerts = fs_err::read_to_string(ALERTS)?;
    for name in alerts.split_whitespace().filter(|word| word.starts_with("relight_")) {
        ensure!(all.contains(&format!("{name}{{")), "no daemon has {name}");
    }
    lab.sh(&format!(
        "rm /etc/relight/*.env; orphan-reaper quarantine purge --all; systemctl restart {}",
        DAEMONS.join(" ")
    ))
    .map(drop)
}

fn a_closed_pipe_and_a_run_without_root_end_in_good_order(
    Namespace { lab, .. }: &Namespace<'_>,
) -> Result<()> {
    const CLOSED: &str = "python3 -c 'import os, sys; r, w = os.pipe(); os.close(r); os.dup2(w, 1); os.execvp(sys.argv[1], sys.argv[1:])'";
    for daemon in DAEMONS {
        for arguments in ["--help", "status", "status -o json"] {
            let output = lab.try_sh(&format!("{CLOSED} {daemon} {arguments}"))?;
            ensure!(
                matches!(output.code, Some(0 | 3)) && output.stderr.is_empty(),
                "{daemon} {arguments}: {output:?}"
            );
        }
        let nobody =
            format!("timeout 20 setpriv --reuid 65534 --regid 65534 --clear-groups {daemon}");
        lab.try_sh(&format!("{nobody} run"))?.expect(1, "as root")?;
        let status = lab.try_sh(&format!("{nobody} status"))?;
        ensure!(
            matches!(status.code, Some(1 | 3)) && format!("{status:?}").contains("as root"),
            "{daemon}: {status:?}"
        );
    }
    Ok(())
}
