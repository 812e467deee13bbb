//! A node in a temporary folder, on which systemctl and the daemons are shell scripts.

use std::time::Duration;

use common::disk::durable;
use common::problem::Problem;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::daemon;
use crate::host::Host;

/// Every program is a link to this script. Running a file that another thread has just written can
/// fail with ETXTBSY, and running a link cannot.
const DISPATCHER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/fake-program");

const SYSTEMCTL: &str = r#"
    case $1 in
      show)
        case $2 in -*) unit=units/$3 ;; *) unit=units/$2 ;; esac
        if [ -e $unit.masked ]; then echo LoadState=masked; else echo LoadState=loaded; fi
        if [ -e $unit.on ]; then echo ActiveState=active; echo WantedBy=multi-user.target
        else echo ActiveState=inactive; echo WantedBy=; fi
        case $* in *--property=*Environment*) ;; *--property=*) exit ;; esac
        cat $unit.environment; exit ;;
      --version) exit ;;
      enable) : >units/$3.on ;;
      disable) rm units/$3.on ;;
    esac
    echo "systemctl $*" >>changes"#;

const DAEMON: &str = r#"
    if [ -e answers/$name.$1.error ]; then cat answers/$name.$1.error >&2; exit 1; fi
    if [ $1 = setup ]; then echo "$name $*" >>changes; else cat answers/$name.$1; fi"#;

pub struct FakeNode {
    pub host: Host,
    _folder: TempDir,
}

impl FakeNode {
    /// It has systemd, and no daemon.
    pub fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path();
        for path in ["bin", "units", "etc/relight"] {
            fs_err::create_dir_all(root.join(path)).unwrap();
        }
        let host = Host {
            root: root.into(),
            settings_folder: root.join("etc/relight"),
            search_path: root.join("bin").into(),
            timeout: Duration::from_secs(60),
        };
        let node = Self { host, _folder: folder };
        node.write("/proc/sys/kernel/hostname", "Edge-1\n");
        node.write("/proc/sys/kernel/random/boot_id", "current\n");
        node.write("/proc/stat", "cpu 1 2 3\nbtime 1773036000\n");
        node.write("/changes", "");
        node.program("systemctl", SYSTEMCTL);
        node.program("sync", r#"echo "sync $*" >>changes"#);
        node
    }

    /// Every daemon is installed, is well, and has no history.
    pub fn with_daemons() -> Self {
        let node = Self::new();
        for name in daemon::ALL {
            node.program(name, DAEMON);
            node.reports(name, &[]);
            node.answers(name, "repairs", &json!({"items": [], "boots": []}));
        }
        node.answers(daemon::POD_RECOVERY, "boots", &json!({"items": []}));
        node
    }

    pub fn with_daemons_enabled() -> Self {
        let node = Self::with_daemons();
        daemon::ALL.iter().for_each(|name| node.write(&format!("/units/{name}.on"), ""));
        node
    }

    /// Installs or replaces a program. `script` runs in the node's root folder.
    pub fn program(&self, name: &str, script: &str) {
        self.write(&format!("/scripts/{name}"), script);
        if self.host.find_program(name).is_none() {
            std::os::unix::fs::symlink(DISPATCHER, self.host.path("/bin").join(name)).unwrap();
        }
    }

    pub fn answers(&self, daemon: &str, verb: &str, json: &Value) {
        self.write(&format!("/answers/{daemon}.{verb}"), &json.to_string());
    }

    pub fn reports(&self, daemon: &str, problems: &[Problem]) {
        let summary = format!("{daemon} is {}.", if problems.is_empty() { "well" } else { "ill" });
        let status = json!({"summary": summary, "items": [], "problems": problems});
        self.answers(daemon, "status", &status);
    }

    /// The commands that have changed something since the last call, with paths as the node sees them.
    pub fn take_changes(&self) -> Vec<String> {
        let changes = self.read("/changes").replace(self.host.root.to_str().unwrap(), "");
        self.write("/changes", "");
        changes.lines().map(String::from).collect()
    }

    pub fn write(&self, path: &str, content: &str) {
        let path = self.host.path(path);
        fs_err::create_dir_all(durable::parent(&path)).unwrap();
        fs_err::write(path, content).unwrap();
    }

    pub fn read(&self, path: &str) -> String {
        fs_err::read_to_string(self.host.path(path)).unwrap()
    }
}

pub fn codes(problems: &[Problem]) -> Vec<&str> {
    problems.iter().map(|problem| problem.code.as_str()).collect()
}
