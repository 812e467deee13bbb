//! Tests of `plugin-watcher stand-in`, which plays the kubelet's side of registration.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use relight_lab::manifests::with;
use relight_lab::vendor::{REGISTRY, Vendor, csi, device, plugin, quirky};
use relight_lab::{Lab, Namespace, wait};
use serde_json::{Value, json};

crate::runner::tests! {
    OnNode: it_and_the_real_kubelet_give_the_same_verdicts,
        our_own_plugins_pass_and_a_live_kubelets_folder_is_refused,
        steps_keep_their_order_and_a_hung_plugin_delays_no_other,
        legacy_rules_watch_the_old_folder_and_speak_csi_0_3;
}

const ROOT: &str = "/run/stand-in";

/// `plugin`, with its socket in `folder` of the stand-in's root.
fn moved(plugin: Value, folder: &str) -> Value {
    let socket = plugin["socket"]
        .as_str()
        .unwrap_or_default()
        .replace(REGISTRY, &format!("{ROOT}/{folder}"));
    with(plugin, "socket", json!(socket))
}

fn start(lab: &Lab, unit: &str, flags: &str) -> Result<()> {
    lab.sh(&format!("rm -rf {ROOT}; systemd-run --collect -u {unit} plugin-watcher stand-in --kubelet-root {ROOT} {flags}")).map(drop)
}

/// The first verdict that each plugin has been told, once there are `count`.
fn verdicts(vendor: &Vendor<'_>, count: usize) -> Result<BTreeMap<String, String>> {
    wait::until("every plugin has a verdict", || {
        let log = vendor.log()?;
        let told = log
            .lines()
            .rev()
            .filter_map(|line| line.split_once(' '))
            .filter(|(_, event)| ["registered", "refused"].contains(event));
        let verdicts: BTreeMap<_, _> =
            told.map(|(id, verdict)| (id.to_owned(), verdict.to_owned())).collect();
        ensure!(verdicts.len() == count, "{verdicts:?}");
        Ok(verdicts)
    })
}

fn it_and_the_real_kubelet_give_the_same_verdicts(
    Namespace { lab, .. }: &Namespace<'_>,
) -> Result<()> {
    let versions = |id: &str, versions: &[&str]| with(csi(id), "versions", json!(versions));
    let named = |plugin, name: &str| with(plugin, "name", json!(name));
    let dra = |id: &str, versions: &[&str]| {
        plugin(id, "DRAPlugin", &format!("{id}.example.com"), versions)
    };
    let first = vec![
        csi("csi"),
        csi("held"),
        versions("mixed", &["0.3.0", "junk", "v1.2", "2.0.0"]),
        versions("old", &["0.3.0"]),
        versions("future", &["2.0.0"]),
        versions("short", &["1"]),
        versions("none", &[]),
        named(csi("capitals"), "Capitals.Example.com"),
        named(csi("underscore"), "a_b.example.com"),
        named(csi("long"), &format!("{}.com", "a".repeat(60))),
        quirky(csi("failing"), "fails"),
        quirky(csi("anonymous"), "no-node-id"),
        with(csi("headless"), "endpoint", json!("/run/nothing.sock")),
        device("device"),
        quirky(device("unhealthy"), "unhealthy"),
        quirky(device("optionless"), "fails"),
        with(device("alpha"), "versions", json!(["v1alpha"])),
        named(device("bare"), "gpu"),
        named(device("native"), "kubernetes.io/gpu"),
        named(device("quota"), "requests.example.com/gpu"),
        named(device("slashes"), "example.com/a/b"),
        dra("dra", &["v1.DRAPlugin"]),
        dra("dra-beta", &["junk", "v1beta1.DRAPlugin"]),
        dra("dra-semver", &["1.0.0"]),
        plugin("alien", "OtherPlugin", "alien", &["1.0.0"]),
    ];
    let second = vec![
        named(csi("twin"), "held.example.com"),
        named(versions("upgrade", &["1.1.0"]), "csi.example.com"),
        named(device("device-twin"), "example.com/device"),
    ];

    lab.sh("systemctl stop plugin-watcher")?;
    start(lab, "stand-in", "")?;
    let verdicts_in = |place: fn(Value) -> Value| {
        let mut all = BTreeMap::new();
        let mut vendors = Vec::new();
        for plugins in [&first, &second] {
            let vendor =
                Vendor::start(lab, &plugins.iter().cloned().map(place).collect::<Vec<_>>())?;
            all.append(&mut verdicts(&vendor, plugins.len())?);
            vendors.push(vendor);
        }
        vendors.into_iter().try_for_each(Vendor::remove).map(|()| all)
    };
    let (real, ours) =
        (verdicts_in(|plugin| plugin)?, verdicts_in(|plugin| moved(plugin, "plugins_registry"))?);
    let differ: Vec<_> =
        real.iter().filter(|(id, verdict)| ours.get(*id) != Some(verdict)).collect();
    ensure!(differ.is_empty(), "the kubelet alone says {differ:?}");
    ensure!(real.values().filter(|verdict| *verdict == "registered").count() == 10, "{real:?}");
    lab.sh("systemctl stop stand-in; systemctl start plugin-watcher").map(drop)
}

fn our_own_plugins_pass_and_a_live_kubelets_folder_is_refused(
    Namespace { lab, .. }: &Namespace<'_>,
) -> Result<()> {
    lab.try_sh("timeout 30 plugin-watcher stand-in")?.expect(1, "a kubelet runs in")?;
    lab.sh(&format!(
        "rm -rf {ROOT}
        systemd-run --collect -p Type=notify -E RELIGHT_STATUS_DIR={ROOT} -u own-csi csi-plugin run --kubelet-root {ROOT} --pool {ROOT}/pool --kubeconfig {ROOT}/none
        systemd-run --collect -p Type=notify -E RELIGHT_STATUS_DIR={ROOT} -u own-kvm kvm-device-plugin run --kubelet-root {ROOT}"
    ))?;
    let said = lab.sh(&format!("plugin-watcher stand-in --once --kubelet-root {ROOT}"))?;
    let mut expected = vec!["local.csi.relight.dev registered", "has the node ID node1"];
    if lab.has_kvm {
        expected.extend(["devices.relight.dev/kvm registered", "kvm-0, kvm-1"]);
    }
    for words in expected {
        ensure!(said.contains(words), "{said}");
    }
    lab.sh("systemctl stop own-csi own-kvm").map(drop)
}

fn steps_keep_their_order_and_a_hung_plugin_delays_no_other(
    Namespace { lab, .. }: &Namespace<'_>,
) -> Result<()> {
    start(lab, "steps", "-o json")?;
    let hung = [quirky(csi("stuck"), "node-info-hangs"), quirky(csi("mute"), "hangs")]
        .map(|plugin| moved(plugin, "plugins_registry"));
    let hung = Vendor::start(lab, &hung)?;
    hung.await_count("stuck node-info-v1", 1)?;

    for _ in 0..2 {
        let vendor = Vendor::start(lab, &[moved(csi("driver"), "plugins_registry/deep/er")])?;
        vendor.await_count("driver registered", 1)?;
        vendor.remove()?;
    }
    let life = ["found", "info", "validated", "node-info", "registered", "deregistered"];
    wait::until("both lives are printed", || {
        let lines = lab
            .journal("steps")?
            .lines()
            .map(serde_json::from_str)
            .collect::<Result<Vec<Value>, _>>()?;
        let of_driver = lines
            .iter()
            .filter(|line| line["socket"].as_str().is_some_and(|path| path.ends_with("/driver")));
        // It may have been asked before it listened, or after it died.
        let steps: Vec<_> = of_driver
            .filter_map(|line| line["step"].as_str())
            .filter(|step| *step != "failed")
            .collect();
        ensure!(steps == life.repeat(2), "{steps:?}");
        Ok(())
    })?;
    ensure!(hung.count("stuck refused")? == 0, "the others waited for its time-out");
    hung.remove()?;
    lab.sh("systemctl stop steps").map(drop)
}

fn legacy_rules_watch_the_old_folder_and_speak_csi_0_3(
    Namespace { lab, .. }: &Namespace<'_>,
) -> Result<()> {
    lab.sh(&format!("rm -rf {ROOT}"))?;
    let old = |id| with(csi(id), "versions", json!(["0.3.0"]));
    let vendor = Vendor::start(
        lab,
        &[
            moved(old("old"), "plugins/vendor"),
            moved(csi("new"), "plugins"),
            moved(device("device"), "plugins"),
            moved(old("hidden"), "plugins/kubernetes.io"),
        ],
    )?;
    let stand_in = format!("plugin-watcher stand-in --once --kubelet-root {ROOT}");
    lab.try_sh(&stand_in)?.expect(3, "old.example.com ignored")?;
    ensure!(
        !vendor.log()?.contains(" re"),
        "the current rules told a plugin in the old folder something"
    );

    lab.try_sh(&format!("{stand_in} --legacy"))?.expect(3, "only a CSI 0.x driver")?;
    for (event, times) in [
        ("old registered", 1),
        ("old node-info-v0", 1),
        ("new refused", 1),
        ("device registered", 1),
        ("hidden asked", 0),
    ] {
        ensure!(vendor.count(event)? == times, "{event}: {}", vendor.log()?);
    }
    vendor.remove()
}
