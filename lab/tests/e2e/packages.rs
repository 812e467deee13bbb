//! The RPMs and debs, made from the same executables as all other tests run.

use std::process::Command;

use anyhow::{Result, ensure};
use relight_lab::manifests::{KVM, asking_for, claim, mounting, pod, with};
use relight_lab::packages::{self, PACKAGING};
use relight_lab::{DAEMONS, ETCD_RECOVERY, Lab, Namespace, SCRIPT, command, damage, wait};
use serde_json::json;

crate::runner::tests! {
    OnStockNode: each_installs_alone_upgrades_under_load_and_erases,
        each_executable_runs_alone_from_its_rpm_and_its_deb,
        the_install_page_installs_survives_a_power_cut_and_removes;
    Beside: they_pass_the_linters_share_no_file_and_run_on_el9;
}

fn they_pass_the_linters_share_no_file_and_run_on_el9() -> Result<()> {
    let script = r#"
        cd "$1"; test "$(ls *.rpm | wc -l) $(ls *.deb | wc -l)" = "9 9"
        rpmlint --strict -c "$0/rpmlint.toml" *.rpm
        lintian --allow-root --fail-on error,warning *.deb
        test "$(rpm -qlp *.rpm | sort | uniq -d)" = /etc/relight
        test -z "$(for deb in *.deb; do dpkg-deb --fsys-tarfile $deb | tar -t; done | grep -v '/$' | sort | uniq -d)"
        test -z "$(rpm -qp --requires *.rpm | grep ^relight)"
        for docs in root/usr/share/doc/*; do grep -qF '](CHANGELOG.md)' $docs/install.md; test -s $docs/CHANGELOG.md; done
        for executable in root/usr/bin/*; do "$2" el9 $executable --version; done"#;
    command::run(
        Command::new(SCRIPT)
            .args(["aside", "sh", "-exc", script, PACKAGING])
            .arg(packages::folder(1)?)
            .arg(SCRIPT),
        b"",
    )?;
    // The test of upgrades needs this, and would otherwise keep its node waiting.
    packages::folder(2).map(drop)
}

/// The node has no package database, so dependencies are not checked.
const RPM: Format = Format { suffix: "rpm", install: "rpm -U --nodeps", erase: "rpm -e" };
const DEB: Format =
    Format { suffix: "deb", install: "dpkg -i --force-depends", erase: "dpkg --purge" };

#[derive(Clone, Copy)]
struct Format {
    suffix: &'static str,
    install: &'static str,
    erase: &'static str,
}

fn bring_both_formats(lab: &Lab, release: usize) -> Result<()> {
    lab.sh("mkdir -p /var/lib/dpkg; touch /var/lib/dpkg/status")?;
    packages::bring(lab, release, &[RPM.suffix, DEB.suffix])
}

fn each_executable_runs_alone_from_its_rpm_and_its_deb(
    Namespace { lab, .. }: &Namespace<'_>,
) -> Result<()> {
    bring_both_formats(lab, 1)?;
    for Format { suffix, install, erase } in [RPM, DEB] {
        let with = |package: &str, check: &dyn Fn() -> Result<String>| {
            lab.sh(&format!("{install} /root/1/{package}[-_][0-9]*.{suffix}"))?;
            check()?;
            lab.sh(&format!("{erase} {package}"))
        };
        for name in DAEMONS.into_iter().chain([ETCD_RECOVERY]) {
            with(&format!("relight-{name}"), &|| {
                lab.sh(&format!("systemctl start {name}"))?;
                let show = format!("systemctl show {name} -P");
                let has_status = format!("{show} StatusText | grep -v 'still starting' | grep .");
                wait::until("it says how it is", || lab.sh(&has_status))?;
                // Exit code 3 is a finding, such as that the unit is not enabled.
                lab.sh(&format!(
                    "{name} status || test $? = 3; test $({show} SubState)$({show} NRestarts) = running0"
                ))
            })?;
        }
        // This node has its host's clock, so only the machine starts that unit.
        with("relight-clock-guard", &|| lab.sh("clock-guard run --once --dry-run"))?;
        with("relight", &|| lab.sh("relight boots"))?;
    }
    Ok(())
}

fn each_installs_alone_upgrades_under_load_and_erases(namespace: &Namespace<'_>) -> Result<()> {
    let lab = namespace.lab;
    for release in [1, 2] {
        bring_both_formats(lab, release)?;
    }
    lab.sh(
        "mkdir -p /var/lib/relight/quarantine/item; touch /var/lib/relight/quarantine/item/data",
    )?;
    let rpms = DAEMONS.map(|daemon| (daemon, RPM));
    for (daemon, Format { suffix, install, erase }) in
        rpms.into_iter().chain([("orphan-reaper", DEB)])
    {
        let install = |release| format!("{install} /root/{release}/relight-{daemon}*.{suffix}");
        let is_off = format!(
            "test $(systemctl is-active {daemon}) = inactive; test -z \"$(find /etc/systemd -name {daemon}.service)\""
        );
        lab.sh(&format!(
            "{}; {is_off}; echo RELIGHT_LOG_LEVEL=debug >>/etc/relight/{daemon}.env",
            install(1)
        ))?;

        let writer = json!([
            "sh",
            "-ec",
            "trap exit TERM; mkdir -p /data; while sleep 0.05; do echo x >>/data/log; sync /data/log; done"
        ]);
        let load = with(pod("load"), "spec.containers.0.command", writer);
        let has_kvm = lab.has_kvm;
        if daemon == "csi-plugin" {
            lab.sh("csi-plugin setup")?;
        }
        lab.sh(&format!("systemctl enable --now {daemon}"))?;
        namespace.apply(&match daemon {
            "csi-plugin" => vec![claim("data", "16Mi"), mounting(load, "data")],
            "kvm-device-plugin" if has_kvm => vec![asking_for(load, KVM)],
            _ => vec![load],
        })?;
        let container = || {
            Ok::<_, anyhow::Error>(
                namespace.await_ready(1)?[0]["status"]["containerStatuses"][0]["containerID"]
                    .clone(),
            )
        };
        let (before, process) = (container()?, format!("systemctl show {daemon} -P MainPID"));
        let is_undisturbed = || {
            let lines = namespace.exec("load", "wc -l </data/log")?;
            wait::until("it has written more", || {
                namespace.exec("load", &format!("test $(wc -l </data/log) -gt {lines}"))
            })?;
            ensure!(container()? == before, "the pod noticed");
            Ok(())
        };

        lab.sh(&format!(
            "old=$({process}); {}; systemctl is-active {daemon}; test $({process}) != $old
             systemctl is-enabled {daemon}; grep ^RELIGHT_LOG_LEVEL /etc/relight/{daemon}.env",
            install(2)
        ))?;
        if has_kvm || daemon != "kvm-device-plugin" {
            wait::until("its status is good", || lab.sh(&format!("{daemon} status")))?;
        }
        is_undisturbed()?;

        if daemon == "csi-plugin" {
            // The record is written once more, a few seconds after its volume is bound.
            let is_tracked =
                format!("grep -q namespaceUid {}/live/*/volume.json", crate::claims::POOL);
            wait::until("the volume is tracked", || lab.sh(&is_tracked))?;
        }
        let data = "find /var/lib/relight -type f -printf '%p %i %s\\n' | sort";
        let kept = lab.sh(data)?;
        lab.sh(&format!("{erase} relight-{daemon}; {is_off}; test ! -e /usr/bin/{daemon}"))?;
        ensure!(lab.sh(data)? == kept);
        is_undisturbed()?;
        // The pod cannot end until a driver unmounts its volume.
        lab.sh(&format!("{}; systemctl start {daemon}", install(1)))?;
        namespace.clear()?;
        lab.sh(&format!("{erase} relight-{daemon}"))?;
    }
    Ok(())
}

/// Runs the commands of one section of docs/install.md on the node, as they are written there.
pub fn run_install_page_section(lab: &Lab, title: &str) -> Result<String> {
    const PAGE: &str = include_str!("../../../docs/install.md");
    // The node has neither dnf nor a registry.
    const PRELUDE: &str = r#"
        dnf() {
            verb=$1; shift
            if [ $verb = remove ]; then rpm -e $(rpm -qa "$@"); else rpm -U --nodeps "$@"; fi
        }
        mkdir -p /root/1; cd /root/1
        export PATH=$PATH:/opt/kubernetes KUBECONFIG=/etc/kubernetes/admin.conf"#;
    let section = PAGE.split("\n## ").find(|section| section.lines().next() == Some(title));
    let blocks = section.unwrap_or_default().split("```sh\n").skip(1);
    let script: String = blocks.filter_map(|block| Some(block.split_once("```")?.0)).collect();
    ensure!(!script.is_empty(), "{title} has no commands");
    let script = format!("{PRELUDE}\n{}", script.replace("image: busybox", "image: lab/busybox:1"));
    // `kubectl delete` would wait for ever on a finalizer.
    lab.sh_with(r#"timeout 300 sh -ec "$(cat)""#, &script)
}

fn the_install_page_installs_survives_a_power_cut_and_removes(
    Namespace { lab, .. }: &Namespace<'_>,
) -> Result<()> {
    packages::bring(lab, 1, &["rpm"])?;
    run_install_page_section(lab, "Install")?;
    run_install_page_section(lab, "Try it")?;
    lab.cut()?;
    damage::empty(lab, &[damage::CPU_MANAGER_STATE])?;
    lab.boot()?;
    Namespace { lab, name: "default".into() }.await_ready(1)?;
    wait::until("all is well again", || lab.sh("relight status"))?;
    let said = run_install_page_section(lab, "After the cut")?;
    for words in ["before the cut", "power cut or crash", "cpu_manager_state"] {
        ensure!(said.contains(words), "{words:?} is not in:\n{said}");
    }

    run_install_page_section(lab, "Remove")?;
    let kinds = "pv,pvc,namespaces,csidrivers,storageclasses,csistoragecapacities,clusterroles,\
                 clusterrolebindings,validatingadmissionpolicies,validatingadmissionpolicybindings";
    let objects = lab.kubectl(&format!("get {kinds} -A -o name"))?;
    ensure!(!objects.contains("relight") && !objects.contains("persistentvolume"), "{objects}");
    let conditions = lab.get("node/node1")?["status"]["conditions"].to_string();
    ensure!(!conditions.contains("Relight"), "{conditions}");
    let left = lab.sh("rpm -qa; find /etc -name 'csi-plugin*'")?;
    ensure!(left.is_empty(), "{left}");
    lab.sh("grep -aq 'before the cut' /var/lib/relight/volumes/live/*/image").map(drop)
}
