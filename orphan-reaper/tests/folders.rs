//! Runs the executable on temporary folders, as at boot: no runtime, no kubelet and no API server.
#![cfg(test)]

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::Command;

use common::time::Boot;
use serde_json::{Value, json};
use tempfile::TempDir;

const KEY: &str = "-----BEGIN RSA PRIVATE KEY-----\nMAMCAQE=\n-----END RSA PRIVATE KEY-----\n";
const RESULT: &str =
    "cni/results/net-0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef-eth0";
const QUARANTINED: [(&str, &str); 7] = [
    ("kubelet/cpu_manager_state", ""),
    ("kubelet/dra_manager_state", "\0half"),
    ("kubelet/pod_status_manager_state", "{\"entries\":{"),
    ("kubelet/pki/kubelet.crt", "-----BEGIN CERTIFICATE-----\nMAMC"),
    ("kubelet/pki/kubelet.key", KEY),
    ("kubelet/pods/a/userns", "\0\0"),
    ("kubelet/pods/a/volumes/kubernetes.io~csi/half/vol_data.json", "{\"driverName\":\"d"),
];
const REMOVED: [(&str, &str); 6] = [
    ("kubelet/.1501036925", ""),
    ("kubelet/device-plugins/.42", "{\"Data\":"),
    ("kubelet/pods/a/volumes/kubernetes.io~csi/empty/vol_data.json", ""),
    (RESULT, "{\"kind\":\0\0\0"),
    ("cni/networks/net/10.0.0.2", ""),
    ("cni/networks/net/fd00::2", "\0"),
];
const INTACT: [(&str, &str); 14] = [
    ("kubelet/.2024", "an operator's notes"),
    ("kubelet/.keep", ""),
    ("net.d/10-net.conflist", "{\"name\":\"net\"}"),
    // Torn, in a network that a user of Podman has made.
    ("cni/networks/web/10.89.0.2", ""),
    ("cni/results/web-fedcba9876543210fedcba9876543210fedcba9876543210fedcba9876543210-eth0", ""),
    ("kubelet/memory_manager_state", "{\"policyName\":\"Future\",\"checksum\":0}\r\n"),
    ("kubelet/kubeadm-flags.env", ""),
    ("kubelet/pods/b/userns", ""),
    ("kubelet/pods/b/volumes/kubernetes.io~csi/v/vol_data.json", "{\"driverName\":\"d\"}"),
    ("kubelet/pods/b/volumes/kubernetes.io~empty-dir/v/vol_data.json", ""),
    ("cni/networks/net/10.0.0.3", "sandbox\r\neth0"),
    ("cni/networks/net/lock", ""),
    ("cni/networks/net/last_reserved_ip.0", ""),
    ("elsewhere/10.0.0.4", ""),
];
const TORN: usize = QUARANTINED.len() + REMOVED.len();

fn put(root: &Path, path: &str, content: &str) {
    fs::create_dir_all(root.join(path).parent().unwrap()).unwrap();
    fs::write(root.join(path), content).unwrap();
}

fn node() -> TempDir {
    let root = TempDir::new().unwrap();
    for (path, content) in QUARANTINED.iter().chain(&REMOVED).chain(&INTACT) {
        put(root.path(), path, content);
    }
    symlink("../../elsewhere", root.path().join("cni/networks/link")).unwrap();
    symlink("../../elsewhere/10.0.0.4", root.path().join("cni/results/link")).unwrap();
    root
}

fn start_failing_runtime(root: &Path) {
    let socket = UnixListener::bind(root.join("cri.sock")).unwrap();
    std::thread::spawn(move || socket.incoming().for_each(drop));
}

/// An API server whose Node reports `boot`, and has `pods`.
fn start_api_server(root: &Path, boot: &str, pods: Vec<Value>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let server = format!("http://{}", listener.local_addr().unwrap());
    let kubeconfig = json!({
        "clusters": [{"name": "c", "cluster": {"server": server}}],
        "contexts": [{"name": "c", "context": {"cluster": "c"}}],
        "current-context": "c",
    });
    put(root, "kubelet.conf", &kubeconfig.to_string());
    // It passes both for the Node and for the list.
    let answer = json!({"metadata": {}, "status": {"nodeInfo": {"bootID": boot}}, "items": pods});
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            BufReader::new(&stream).lines().find(|line| line.as_ref().unwrap().is_empty());
            write!(stream, "HTTP/1.1 200 -\r\nConnection: close\r\n\r\n{answer}").unwrap();
        }
    });
}

fn block_quarantines(root: &Path) {
    put(root, "quarantine", "in the way");
    put(root, "relight-quarantine", "in the way");
    put(root, "kubelet/relight-quarantine", "in the way");
}

/// The exit code, and all that it said.
fn reaper(root: &Path, line: &str) -> (i32, String) {
    run(Command::new("/usr/bin/prlimit"), root, line)
}

/// [`reaper`], with the variable by which it takes itself for a unit's main process.
fn reaper_as_unit(root: &Path, line: &str) -> (i32, String) {
    let mut shell = Command::new("/bin/sh");
    shell.args(["-c", r#"SYSTEMD_EXEC_PID=$$ exec /usr/bin/prlimit "$@""#, "sh"]);
    run(shell, root, line)
}

fn run(mut command: Command, root: &Path, line: &str) -> (i32, String) {
    // Whatever a test puts on the disk, this much memory has to do.
    command.args([
        &format!("--data={}", 64 << 20),
        "--core=0",
        env!("CARGO_BIN_EXE_orphan-reaper"),
    ]);
    command.args(line.split(' ')).args([
        "--kubelet-root=kubelet",
        "--cni-root=cni",
        "--cni-config=net.d",
        "--quarantine=quarantine",
        "--runtime-endpoint=cri.sock",
        "--kubeconfig=kubelet.conf",
        "--node-name=node",
    ]);
    command.current_dir(root).env_clear().env("RELIGHT_CONFIG_DIR", root);
    command.env("RELIGHT_STATE_DIR", root.join("state"));
    command.env("RELIGHT_STATUS_DIR", root.join("status"));
    let output = command.env("RELIGHT_ALL", "true").output().unwrap();
    let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    (output.status.code().unwrap(), said)
}

fn torn_left(root: &Path) -> usize {
    for (path, content) in INTACT {
        assert_eq!(fs::read_to_string(root.join(path)).unwrap(), content, "{path}");
    }
    assert!(root.join("cni/results/link").is_symlink());
    QUARANTINED.iter().chain(&REMOVED).filter(|(path, _)| root.join(path).exists()).count()
}

fn quarantined(root: &Path) -> Vec<Value> {
    let list: Value = serde_json::from_str(&reaper(root, "quarantine list -o json").1).unwrap();
    list["items"].as_array().unwrap().clone()
}

#[test]
fn torn_files_go_and_nothing_else_does() {
    let node = node();
    let root = node.path();
    assert_eq!((reaper(root, "status").0, torn_left(root)), (0, TORN));
    let (_, said) = reaper(root, "run --once --dry-run");
    // The folder of the record that is set aside has a line of its own.
    assert_eq!((said.matches("would ").count(), torn_left(root)), (TORN + 1, TORN), "{said}");
    assert!(!root.join("quarantine").exists());

    assert_eq!((reaper(root, "run --once").0, torn_left(root)), (0, 0));
    assert_eq!(fs::metadata(root.join("quarantine")).unwrap().permissions().mode() & 0o777, 0o700);
    assert!(reaper(root, "status").1.contains("holds 7 items"));
    let history: Value = serde_json::from_str(&reaper(root, "repairs -o json").1).unwrap();
    let counts = json!({
        "TornKubeletState": 4, "TornServingCertificate": 2, "TornVolumeRecord": 3,
        "TornCniFile": 3, "UnfinishedCheckpoint": 2,
    });
    assert_eq!(history["boots"][0]["counts"], counts);
    for item in quarantined(root) {
        assert_eq!(
            reaper(root, &format!("quarantine restore {}", item["id"].as_str().unwrap())).0,
            0
        );
    }
    for (path, content) in QUARANTINED {
        assert_eq!(fs::read_to_string(root.join(path)).unwrap(), content, "{path}");
    }
    assert_eq!(fs::read_dir(root.join("quarantine")).unwrap().count(), 0);
}

#[test]
fn with_a_mistake_in_the_settings_torn_files_are_set_aside_and_nothing_is_deleted() {
    let node = node();
    let root = node.path();
    put(root, "relight.env", "RELIGHT_LOG_LEVEL=deb\n");
    let volume = root.join("kubelet/pods/a/volumes/kubernetes.io~csi/empty");
    let (_, said) = reaper_as_unit(root, "run --once");
    // The kubelet's two temporary files keep nothing down, and so they wait.
    assert_eq!((torn_left(root), volume.exists()), (2, true), "{said}");
    let record = fs::read_to_string(root.join("status/orphan-reaper.problems.json")).unwrap();
    assert!(record.contains("InvalidSettings"), "{record}");

    fs::remove_file(root.join("relight.env")).unwrap();
    assert_eq!(quarantined(root).len(), TORN - 2);
    assert_eq!(
        (reaper_as_unit(root, "run --once").0, torn_left(root), volume.exists()),
        (0, 0, false)
    );
}

#[test]
fn a_volumes_folder_without_a_record_goes_at_boot_if_it_holds_nothing() {
    let root = TempDir::new().unwrap();
    let volumes = root.path().join("kubelet/pods/a/volumes/kubernetes.io~csi");
    for folder in ["bare", "missing/mount", "torn/mount", "valid/mount", "deep/mount/x", "odd/x"] {
        fs::create_dir_all(volumes.join(folder)).unwrap();
    }
    put(&volumes, "torn/vol_data.json", "{");
    put(&volumes, "valid/vol_data.json", r#"{"driverName":"d"}"#);
    put(&volumes, "data/mount/db", "");
    put(&volumes, "file/mount", "");
    symlink("bare", volumes.join("link")).unwrap();
    let left = || {
        let mut names: Vec<_> =
            fs::read_dir(&volumes).unwrap().map(|entry| entry.unwrap().file_name()).collect();
        names.sort();
        names
    };

    let all = left();
    start_failing_runtime(root.path());
    reaper(root.path(), "run --once");
    assert_eq!(left(), all, "pods may be running");

    fs::remove_file(root.path().join("cri.sock")).unwrap();
    let (code, said) = reaper(root.path(), "run --once");
    assert_eq!(code, 0, "{said}");
    assert_eq!(left(), ["data", "file", "link", "odd", "valid"]);
    assert!(volumes.join("valid/mount").exists());
}

#[test]
fn a_pod_that_is_stuck_terminating_without_a_volume_record_is_reported() {
    let node = TempDir::new().unwrap();
    let root = node.path();
    fs::create_dir_all(root.join("kubelet/pod-resources")).unwrap();
    let _kubelet = UnixListener::bind(root.join("kubelet/pod-resources/kubelet.sock")).unwrap();
    let (csi, empty_dir) = ("kubernetes.io~csi/v/mount", "kubernetes.io~empty-dir/v");
    let pods = [
        ("no-record", csi, 2001, 30, "Failed"),
        ("no-folder", "", 2001, 30, "Succeeded"),
        ("in-time", csi, 2125, 30, "Failed"),
        ("still-running", csi, 2001, 30, "Running"),
        ("held-by-a-finalizer", "", 2001, 0, "Failed"),
        ("being-emptied", empty_dir, 2001, 30, "Failed"),
        ("with-record", csi, 2001, 30, "Failed"),
    ];
    let pods = pods.map(|(uid, volume, year, grace, phase)| {
        fs::create_dir_all(root.join(format!("kubelet/pods/{uid}/volumes/{volume}"))).unwrap();
        let metadata = json!({
            "namespace": "shop", "name": uid, "uid": uid,
            "deletionTimestamp": format!("{year}-01-01T00:00:00Z"), "deletionGracePeriodSeconds": grace,
        });
        json!({"metadata": metadata, "status": {"phase": phase}})
    });
    let record = "kubelet/pods/with-record/volumes/kubernetes.io~csi/v/vol_data.json";
    put(root, record, r#"{"driverName":"d"}"#);
    start_api_server(root, &Boot::now().unwrap().id, pods.into());

    let status: Value = serde_json::from_str(&reaper(root, "status -o json").1).unwrap();
    let items = status["items"].as_array().unwrap().iter();
    let stuck = items.filter(|item| item["reason"].as_str().unwrap().contains("Terminating"));
    assert_eq!(Vec::from_iter(stuck.map(|it| &it["pod"])), ["shop/no-folder", "shop/no-record"]);
    assert!(status["attention"].to_string().contains("restart the kubelet"), "{status}");
}

#[test]
fn a_mirror_pod_keeps_its_static_pods_folder_and_another_machines_node_is_not_believed() {
    for (boot, verdict) in [(Boot::now().unwrap().id, "kept"), ("other".into(), "unknown")] {
        let root = TempDir::new().unwrap();
        fs::create_dir_all(root.path().join("kubelet/pods/static-1")).unwrap();
        let annotations = json!({"kubernetes.io/config.mirror": "static-1"});
        let mirror = json!({"metadata": {"uid": "mirror-1", "annotations": annotations}});
        start_api_server(root.path(), &boot, vec![mirror]);
        let status: Value = serde_json::from_str(&reaper(root.path(), "status -o json").1).unwrap();
        assert_eq!(status["items"][0]["verdict"], verdict);
    }
}

#[test]
fn what_the_chosen_quarantine_cannot_take_survives_a_wipe_of_the_kubelets_root() {
    let node = node();
    let root = node.path();
    put(root, "quarantine", "in the way");
    assert_eq!(reaper(root, "run --once").0, 0);
    fs::remove_dir_all(root.join("kubelet")).unwrap();
    assert_eq!(quarantined(root).len(), QUARANTINED.len());
}

#[test]
fn a_volumes_folder_stays_whole_while_its_record_cannot_be_set_aside() {
    let root = TempDir::new().unwrap();
    let volume = root.path().join("kubelet/pods/a/volumes/kubernetes.io~csi/v");
    put(&volume, "vol_data.json", "{");
    fs::create_dir(volume.join("mount")).unwrap();
    block_quarantines(root.path());
    let (code, said) = reaper(root.path(), "run --once --dry-run");
    assert!(code == 1 && !said.contains("would "), "{said}");
    assert_eq!(reaper(root.path(), "run --once").0, 1);
    assert!(volume.join("mount").exists());
}

/// A kubelet's `pki` whose current certificate for `role` is cut short, beside ones that expire in `years`.
fn rotated(role: &str, years: &[u32]) -> TempDir {
    let root = TempDir::new().unwrap();
    let pki = root.path().join("kubelet/pki");
    let certificate = |year| {
        let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/certificates");
        fs::read_to_string(format!("{folder}/until-{year}.crt")).unwrap()
    };
    for (index, year) in years.iter().enumerate() {
        put(&pki, &format!("kubelet-{role}-{index}.pem"), &(certificate(*year) + KEY));
    }
    put(&pki, "kubelet-other-0.pem", &(certificate(2125) + KEY));
    put(&pki, &format!("kubelet-{role}-keyless.pem"), &certificate(2125));
    let torn = format!("kubelet-{role}-torn.pem");
    put(&pki, &torn, &(certificate(2125) + &KEY[..40]));
    symlink(pki.join(torn), pki.join(format!("kubelet-{role}-current.pem"))).unwrap();
    root
}

#[test]
fn a_torn_rotated_certificate_gives_way_to_the_valid_one_that_lasts_longest_even_beside_pods() {
    for (role, pods_may_run) in [("client", false), ("server", true)] {
        let node = rotated(role, &[2125, 2120, 2001]);
        let root = node.path();
        if pods_may_run {
            start_failing_runtime(root);
        }
        let current = root.join(format!("kubelet/pki/kubelet-{role}-current.pem"));
        let torn = fs::read(&current).unwrap();
        assert!(reaper(root, "run --once --dry-run").1.contains("would point"));
        assert_eq!(fs::read(&current).unwrap(), torn);

        let (code, said) = reaper(root, "run --once");
        assert_eq!(code, 0, "{said}");
        assert_eq!(fs::read_link(&current).unwrap(), Path::new(&format!("kubelet-{role}-0.pem")));
        assert_eq!(fs::read(quarantined(root)[0]["path"].as_str().unwrap()).unwrap(), torn);
        assert_eq!(reaper(root, "run --once"), (0, String::new()));
    }
}

#[test]
fn with_no_valid_one_beside_it_a_serving_certificate_is_set_aside_and_a_client_credential_stays() {
    for (role, code, stays) in [("server", 0, false), ("client", 3, true)] {
        let root = rotated(role, &[2001]);
        let current = root.path().join(format!("kubelet/pki/kubelet-{role}-current.pem"));
        assert_eq!(
            (reaper(root.path(), "run --once").0, current.exists()),
            (code, stays),
            "{role}"
        );
        assert_eq!(quarantined(root.path()).len(), usize::from(!stays));
    }
}

#[test]
fn a_torn_certificate_outside_the_kubelets_pki_is_only_reported() {
    let root = rotated("server", &[2125]);
    let torn = root.path().join("kubelet/pki/kubelet-server-torn.pem");
    fs::rename(&torn, root.path().join("own.pem")).unwrap();
    symlink("../../own.pem", &torn).unwrap();
    assert_eq!((reaper(root.path(), "run --once").0, torn.exists()), (3, true));
}

#[test]
fn a_client_credential_with_no_earlier_one_and_the_device_checkpoint_are_only_reported() {
    for path in ["pki/kubelet-client-current.pem", "device-plugins/kubelet_internal_checkpoint"] {
        let root = TempDir::new().unwrap();
        put(root.path(), &format!("kubelet/{path}"), "");
        let (code, said) = reaper(root.path(), "run --once");
        assert!(code == 3 && said.contains(path), "{said}");
        assert!(root.path().join("kubelet").join(path).exists());
    }
}

#[test]
fn a_file_that_is_too_large_to_read_is_reported_and_never_taken_for_torn() {
    let root = node();
    for (path, _) in QUARANTINED.iter().chain(&REMOVED) {
        // All zeros, which within the limit would be removed without a copy.
        fs::File::create(root.path().join(path)).unwrap().set_len(1 << 30).unwrap();
    }
    let (code, said) = reaper(root.path(), "run --once");
    assert_eq!((code, torn_left(root.path())), (3, TORN), "{said}");
    assert!(said.contains("larger than the limit of 4 MiB"), "{said}");
}

#[test]
fn a_file_within_the_limit_cannot_take_much_memory() {
    let root = node();
    let dense = |size: usize| format!(r#"{{"a":[{}0]}}"#, r#"{"":0},"#.repeat(size / 7 - 2));
    let paths = [
        "kubelet/actuated_pods_state",
        "kubelet/pods/c/volumes/kubernetes.io~csi/v/vol_data.json",
        "cni/results/net-2-eth0",
    ];
    for path in paths {
        put(root.path(), path, &dense(4 << 20));
    }
    let configuration = dense((1 << 20) - 16).replacen('{', r#"{"name":"net","#, 1);
    put(root.path(), "net.d/00.conflist", &configuration);
    assert_eq!((reaper(root.path(), "run --once").0, torn_left(root.path())), (0, 0));
    assert!(paths.iter().all(|path| root.path().join(path).exists()));
}

#[test]
fn a_link_in_place_of_a_cni_folder_is_not_followed() {
    let root = node();
    fs::rename(root.path().join("cni/results"), root.path().join("moved")).unwrap();
    symlink("../moved", root.path().join("cni/results")).unwrap();
    assert_eq!((reaper(root.path(), "run --once").0, torn_left(root.path())), (0, 1));
}

#[test]
fn a_runtime_that_does_not_answer_is_not_taken_for_an_idle_one() {
    let root = node();
    start_failing_runtime(root.path());
    let (code, said) = reaper(root.path(), "run --once");
    assert_eq!((code, torn_left(root.path())), (3, QUARANTINED.len() + 3), "{said}");
    assert!(said.contains("unknown whether pods run"), "{said}");
}

#[test]
fn a_lease_stays_while_the_allocator_has_its_lock_and_stops_nothing_else() {
    let root = node();
    let lock = fs::File::open(root.path().join("cni/networks/net/lock")).unwrap();
    lock.lock().unwrap();
    let (code, said) = reaper(root.path(), "run --once");
    assert_eq!((code, torn_left(root.path())), (1, 2));
    assert_eq!(said.matches("holds the lock").count(), 1, "{said}");
    assert!(said.contains("CleanupFailed") && said.contains("1 other path"), "{said}");
}

#[test]
fn with_no_quarantine_only_what_is_blank_goes() {
    let node = node();
    let root = node.path();
    block_quarantines(root);
    assert_eq!(reaper(root, "run --once --dry-run").0, 1);
    assert_eq!((reaper(root, "run --once").0, torn_left(root)), (1, QUARANTINED.len() - 2));

    fs::remove_file(root.join("kubelet/relight-quarantine")).unwrap();
    assert_eq!((reaper(root, "run --once").0, torn_left(root)), (0, 0));
    assert_eq!(quarantined(root).len(), QUARANTINED.len() - 2);
}

#[test]
fn a_quarantine_of_format_1_opens_whole_and_nothing_is_lost_by_a_wrong_command() {
    const ID: &str = "20261225-101500-0a1b2c";
    let node = TempDir::new().unwrap();
    let root = node.path();
    let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/quarantine-format-1");
    assert!(
        Command::new("cp")
            .args(["-r", fixture])
            .arg(root.join("quarantine"))
            .status()
            .unwrap()
            .success()
    );
    put(root, "quarantine/photos/data", "somebody else's");
    let items = quarantined(root);
    assert_eq!((items.len(), &items[0]["time"]), (2, &"2026-12-25T10:15:00Z".into()));
    assert!(items[0]["origin"].as_str().unwrap().ends_with("~nfs/data"));
    assert!(items[0]["reason"].as_str().unwrap().contains("shop/db-0"));

    fs::create_dir(root.join("taken")).unwrap();
    fs::create_dir_all(root.join("kubelet/pods")).unwrap();
    symlink("kubelet/pods", root.join("link")).unwrap();
    for (line, code) in [
        (format!("quarantine restore {ID} --to taken"), 1),
        (format!("quarantine purge {ID} ../quarantine/photos"), 1),
        (format!("quarantine restore {ID} --to kubelet/pods/dead-1/backup"), 1),
        (format!("quarantine restore {ID} --to link/dead-1/backup"), 1),
        (format!("quarantine restore {ID} --to absent/../kubelet/pods/dead-1/backup"), 1),
        ("quarantine purge".into(), 2),
    ] {
        assert_eq!((reaper(root, &line).0, quarantined(root).len()), (code, 2), "{line}");
    }
    assert_eq!(reaper(root, &format!("quarantine restore {ID} --to back")).0, 0);
    assert_eq!(fs::read_to_string(root.join("back/table.db")).unwrap(), "the only copy\n");
    assert_eq!((reaper(root, "quarantine purge --all").0, quarantined(root).len()), (0, 0));
    assert!(root.join("quarantine/photos/data").exists());
}
