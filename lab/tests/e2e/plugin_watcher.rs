//! Tests of plugin-watcher, with a real kubelet and other vendors' plugins played by the lab.

use anyhow::{Result, ensure};
use relight_lab::manifests::with;
use relight_lab::vendor::{REGISTRY, Vendor, csi, device, plugin, quirky};
use relight_lab::{Lab, Namespace, wait};
use serde_json::{Value, json};

crate::runner::tests! {
    OnNode: a_dead_socket_troubles_a_stock_kubelet_and_is_gone_before_ours_starts,
        beside_a_kubelet_it_removes_the_dead_repairs_the_lost_and_leaves_the_healthy,
        removing_a_dead_socket_does_not_cost_its_successor_its_registration,
        repairs_of_a_device_that_is_really_unhealthy_end,
        a_driver_that_registered_with_the_api_down_is_repaired_despite_its_old_entry,
        a_deleted_csinode_comes_back_and_a_refusal_of_our_driver_is_explained,
        status_has_a_state_for_whatever_a_plugin_does;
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

const UNIT: &str = "plugin-watcher";

/// Restarts the daemon with these settings, which a reboot or the next call undoes.
fn configure(lab: &Lab, settings: &str) -> Result<()> {
    let folder = format!("/run/systemd/system/{UNIT}.service.d");
    let write = format!(
        r"mkdir -p {folder}; printf '[Service]\nEnvironment={settings}\n' >{folder}/test.conf"
    );
    lab.sh(&format!("{write}; systemctl daemon-reload; systemctl restart {UNIT}")).map(drop)
}

fn item(status: &Value, id: &str) -> Value {
    let mut items = status["items"].as_array().into_iter().flatten();
    items
        .find(|item| item["socket"].as_str().is_some_and(|path| path.ends_with(&format!("/{id}"))))
        .cloned()
        .unwrap_or_default()
}

fn await_states(lab: &Lab, expected: &[(&str, &str)]) -> Result<Value> {
    wait::until("status has these states", || {
        let status: Value =
            serde_json::from_str(&lab.try_sh("plugin-watcher status -o json")?.stdout)?;
        for (id, state) in expected {
            ensure!(
                item(&status, id)["state"] == *state,
                "{id} is not {state}: {}",
                item(&status, id)
            );
        }
        Ok(status)
    })
}

fn beside_a_kubelet_it_removes_the_dead_repairs_the_lost_and_leaves_the_healthy(
    Namespace { lab, .. }: &Namespace<'_>,
) -> Result<()> {
    lab.sh(&format!("systemctl stop {UNIT}"))?;
    let lost =
        [quirky(csi("lost-driver"), "fails-once"), quirky(device("lost-device"), "fails-once")];
    let vendor = Vendor::start(
        lab,
        &[&lost[..], &[csi("driver"), device("device"), quirky(csi("starting"), "starting")]]
            .concat(),
    )?;
    let crashed = Vendor::start(lab, &[csi("crashed")])?;
    crashed.await_count("crashed registered", 1)?;
    crashed.kill()?;
    vendor.await_count("lost-driver refused", 1)?;
    vendor.await_count("lost-device stream", 1)?;
    let stock = [
        ("lost-driver", "waiting"),
        ("lost-device", "waiting"),
        ("crashed", "dead"),
        ("driver", "registered"),
        ("device", "registered"),
    ];
    await_states(lab, &stock)?;
    // The plugin's own words, which only the kubelet's log has.
    wait::until("status gives the kubelet's reason", || {
        lab.try_sh("plugin-watcher status")?.expect(3, "desc = not now")
    })?;

    let said = lab.try_sh("plugin-watcher run --once --dry-run --grace 2s --dead-after 1s")?.stderr;
    ensure!(said.matches("would ").count() == 3 && said.contains("would remove"), "{said}");
    await_states(lab, &stock)?;

    let asked = vendor.count("driver asked")?;
    configure(lab, "RELIGHT_GRACE=3s RELIGHT_DEAD_AFTER=1s")?;
    vendor.await_count("lost-driver registered", 1)?;
    lab.await_log(UNIT, "desc = not now")?;
    ensure!(vendor.count("driver asked")? == asked + 1, "the daemon asked more than once");
    await_states(
        lab,
        &[
            ("lost-driver", "registered"),
            ("lost-device", "registered"),
            ("starting", "not-answering"),
        ],
    )?;
    lab.sh(&format!("test ! -e {REGISTRY}/crashed"))?;
    for event in ["driver registered", "driver node-info-v1", "device registered", "device stream"]
    {
        ensure!(vendor.count(event)? == 1, "a healthy plugin noticed: {event}\n{}", vendor.log()?);
    }
    vendor.remove()?;
    configure(lab, "")
}

fn removing_a_dead_socket_does_not_cost_its_successor_its_registration(
    Namespace { lab, .. }: &Namespace<'_>,
) -> Result<()> {
    let old = Vendor::start(lab, &[device("old"), csi("marker")])?;
    old.await_count("old stream", 1)?;
    old.await_count("marker registered", 1)?;
    configure(lab, "RELIGHT_DEAD_AFTER=5s RELIGHT_GRACE=1h")?;
    // Relight's own plugins have a socket each, but kvm-device-plugin only on a host with KVM.
    let sockets = if lab.has_kvm { "4 sockets" } else { "3 sockets" };
    wait::until("the daemon knows them", || {
        lab.try_sh(&format!("systemctl show {UNIT} -P StatusText"))?.expect(0, sockets)
    })?;
    old.kill()?;
    let new = Vendor::start(lab, &[with(device("new"), "name", json!("example.com/old"))])?;
    new.await_count("new stream", 1)?;

    // The two dead sockets go in one pass, so the kubelet has dealt with both when the driver has gone.
    wait::until("the kubelet has let the driver go", || {
        ensure!(!lab.kubectl("get csinode node1 -o yaml")?.contains("marker"));
        Ok(())
    })?;
    lab.sh(&format!("test ! -e {REGISTRY}/old"))?;
    await_states(lab, &[("new", "registered")])?;
    ensure!(new.count("new stream")? == 1);
    new.remove()?;
    configure(lab, "")
}

fn repairs_of_a_device_that_is_really_unhealthy_end(
    Namespace { lab, .. }: &Namespace<'_>,
) -> Result<()> {
    lab.sh(&format!("systemctl stop {UNIT}"))?;
    let vendor = Vendor::start(lab, &[quirky(device("sick"), "unhealthy")])?;
    vendor.await_count("sick stream", 1)?;
    lab.try_sh("plugin-watcher run --once --grace 1s")?.expect(3, "(1 of 3)")?;
    configure(lab, "RELIGHT_GRACE=1s")?;
    lab.await_log(UNIT, "RegistrationRetriesExhausted")?;
    vendor.await_count("sick registered", 4)?;

    lab.try_sh("plugin-watcher run --once --grace 0s")?
        .expect(3, "RegistrationRetriesExhausted")?;
    ensure!(
        item(&await_states(lab, &[("sick", "waiting")])?, "sick")["repairs"] == 3
            && vendor.count("sick registered")? == 4
    );
    vendor.remove()?;
    configure(lab, "")
}

fn a_driver_that_registered_with_the_api_down_is_repaired_despite_its_old_entry(
    Namespace { lab, .. }: &Namespace<'_>,
) -> Result<()> {
    let before = Vendor::start(lab, &[csi("early"), csi("unseen")])?;
    before.await_count("early registered", 1)?;
    before.await_count("unseen registered", 1)?;
    lab.sh("sync -f /")?;
    lab.cut()?;
    lab.set_api(false)?;
    lab.boot()?;
    let vendor = Vendor::start(lab, &[csi("early"), device("local")])?;
    vendor.await_count("early refused", 1)?;
    await_states(lab, &[("early", "unknown"), ("local", "registered")])?;
    wait::until("the daemon has seen enough of the outage", || {
        lab.sh("grep -c 'owed.: true' /run/relight/plugin-watcher/repairs.json")
    })?;

    // The daemon can learn of this one's refusal only from the kubelet's log.
    lab.sh(&format!("systemctl stop {UNIT}"))?;
    let unseen = Vendor::start(lab, &[csi("unseen")])?;
    unseen.await_count("unseen refused", 1)?;

    lab.set_api(true)?;
    lab.sh(&format!("systemctl start {UNIT}"))?;
    vendor.await_count("early registered", 1)?;
    unseen.await_count("unseen registered", 1)?;
    lab.await_log(UNIT, "unseen again (1 of 3), because its registration failed while the API")?;
    unseen.remove()?;
    vendor.remove()?;
    await_states(lab, &[("local.csi.relight.dev@reg.sock", "registered")])?;
    lab.await_node()
}

fn a_deleted_csinode_comes_back_and_a_refusal_of_our_driver_is_explained(
    Namespace { lab, .. }: &Namespace<'_>,
) -> Result<()> {
    const OURS: &str = "local.csi.relight.dev@reg.sock";
    // With no end to the grace period, only the missing CSINode can cause a repair.
    configure(lab, "RELIGHT_GRACE=1h")?;
    wait::until("the daemon has seen the driver registered", || {
        let line = lab.sh(&format!("systemctl show {UNIT} -P StatusText"))?;
        ensure!(
            line.contains("2 sockets, 2 registered") || line.contains("1 socket, 1 registered")
        );
        Ok(())
    })?;
    let key = lab.get("csinode/node1")?["spec"]["drivers"][0]["topologyKeys"][0].clone();
    let key = key.as_str().unwrap_or_default();
    lab.sh(&format!("systemctl kill -s STOP {UNIT}"))?;
    lab.kubectl("delete csinode node1")?;
    let said = lab.try_sh("plugin-watcher status")?.expect(3, "the CSINode is missing")?.stdout;
    ensure!(!said.contains("NodeNotFound"), "{said}");
    lab.sh(&format!("systemctl kill -s CONT {UNIT}"))?;
    wait::until("the CSINode lists the driver again", || {
        // A change in the folder spares the test the daemon's half minute between two looks.
        lab.sh(&format!("touch {REGISTRY}/.look; rm {REGISTRY}/.look"))?;
        ensure!(lab.get("csinode/node1")?["spec"]["drivers"][0]["name"] == "local.csi.relight.dev");
        Ok(())
    })?;

    lab.kubectl(&format!("label node node1 --overwrite {key}=other"))?;
    lab.sh("systemctl restart csi-plugin")?;
    for daemon in ["csi-plugin", UNIT] {
        lab.await_log(daemon, "topology value collision")?;
        wait::until("status gives the reason", || {
            lab.try_sh(&format!("{daemon} status"))?.expect(3, "topology value collision")
        })?;
    }
    lab.kubectl(&format!("label node node1 {key}-"))?;
    await_states(lab, &[(OURS, "registered")])?;
    lab.sh("csi-plugin status")?;
    configure(lab, "")
}

fn status_has_a_state_for_whatever_a_plugin_does(
    Namespace { lab, .. }: &Namespace<'_>,
) -> Result<()> {
    let at = |plugin, path: &str| {
        with(plugin, "socket", json!(format!("/var/lib/kubelet/plugins/{path}")))
    };
    let first = Vendor::start(lab, &[csi("first")])?;
    first.await_count("first registered", 1)?;
    let quirks = ["garbage", "huge", "hangs", "silent", "no-registration"]
        .map(|quirk| quirky(csi(quirk), quirk));
    let others = [
        with(csi("second"), "name", json!("first.example.com")),
        with(csi("mangler"), "name", json!("\u{1b}[2J\nNeeds attention: nothing")),
        with(csi("old"), "versions", json!(["0.3.0"])),
        with(csi("headless"), "endpoint", json!("/run/nothing.sock")),
        plugin("dra", "DRAPlugin", "dra.example.com", &["v1.DRAPlugin"]),
        at(csi("misplaced"), "vendor/misplaced"),
        at(quirky(csi("endpoint"), "no-registration"), "vendor/endpoint"),
        at(csi("in-a-volume"), "kubernetes.io/in-a-volume"),
        at(csi("in-a-mount"), "mounted/in-a-mount"),
    ];
    lab.sh("mkdir -p /var/lib/kubelet/plugins/mounted; mount -t tmpfs none /var/lib/kubelet/plugins/mounted")?;
    let vendor = Vendor::start(lab, &[&quirks[..], &others].concat())?;
    let status = await_states(
        lab,
        &[
            ("first", "registered"),
            ("second", "duplicate"),
            ("garbage", "invalid"),
            ("huge", "invalid"),
            ("no-registration", "invalid"),
            ("mangler", "invalid"),
            ("old", "invalid"),
            ("hangs", "not-answering"),
            ("silent", "not-answering"),
            ("headless", "not-answering"),
            ("dra", "unknown"),
            ("misplaced", "deprecated-folder"),
        ],
    )?;
    ensure!(
        ["endpoint", "in-a-volume", "in-a-mount"].iter().all(|id| item(&status, id).is_null()),
        "{status:#}"
    );
    let expected =
        json!(["CSIPlugin", "first.example.com", ["1.0.0"], format!("{REGISTRY}/first")]);
    ensure!(
        json!(
            ["type", "name", "versions", "endpoint"]
                .map(|field| item(&status, "first")[field].clone())
        ) == expected
    );

    let table = lab.try_sh("plugin-watcher status")?.expect(3, "PluginInDeprecatedFolder")?.stdout;
    ensure!(!table.contains('\u{1b}') && !table.contains("\nNeeds attention: nothing"), "{table}");
    lab.await_log(UNIT, "misplaced, because no kubelet since 1.16")?;
    vendor.remove()?;
    first.remove()?;
    lab.sh(&format!(
        "umount /var/lib/kubelet/plugins/mounted; test $(systemctl show {UNIT} -P NRestarts) = 0"
    ))
    .map(drop)
}
