//! `relight report`: one archive for a bug report.
//!
//! It is made from an allow-list: the output of the commands below, and the values of the settings
//! below. No file or folder is copied, so a credential or a volume cannot get in by lying near one.

use std::io::Write;
use std::path::PathBuf;

use common::disk::durable;
use common::report::{self, Outcome};
use common::settings::file::{self, Assignment};
use common::text;
use flate2::Compression;
use flate2::write::GzEncoder;
use fs_err::os::unix::fs::OpenOptionsExt;
use k8s_openapi::jiff::Timestamp;

use crate::host::{Host, in_parallel};
use crate::{daemon, settings};

/// Each file's name, and the command that fills it.
const NODE_COMMANDS: [(&str, &str); 8] = [
    ("version.txt", "relight --version"),
    ("kernel.txt", "uname -srvm"),
    ("systemd.txt", "systemctl --version"),
    ("os.txt", "grep ^PRETTY_NAME= /etc/os-release"),
    // A mount's source and its filesystem's options can hold a password, so both are left out.
    ("mounts.txt", "findmnt --list --notruncate --output TARGET,FSTYPE,MAJ:MIN,FSROOT,VFS-OPTIONS"),
    ("space.txt", "df --local --human-readable --output=target,fstype,size,avail,iavail"),
    ("status.txt", "relight status"),
    ("boots.txt", "relight boots"),
];

/// The same for each daemon, whose name takes the place of `NAME`.
const DAEMON_COMMANDS: [(&str, &str); 5] = [
    ("version.txt", "NAME --version"),
    ("status.json", "NAME status -o json"),
    ("repairs.json", "NAME repairs -o json"),
    // Not all properties, because `Environment` can hold a proxy's password.
    (
        "unit.txt",
        "systemctl show NAME --property=LoadState,ActiveState,SubState,Result,UnitFileState,\
         NRestarts,StatusText,ActiveEnterTimestamp,Before,DropInPaths,MemoryCurrent",
    ),
    ("journal.txt", "journalctl --unit=NAME* --lines=5000 --output=short-iso-precise --no-pager"),
];

/// The settings whose values are known to be no secret, without their `RELIGHT_`.
const PUBLIC_SETTINGS: &str = "ADMIN_KUBECONFIG BOOT_PASS CNI_CONFIG CNI_GRACE CNI_ROOT CONF_DIR \
    DEADLINE DEAD_AFTER DEVICE DOMAIN DRY_RUN ENDPOINT GRACE HOST_ROOT KUBECONFIG KUBELET_ROOT KUBERNETES_DIR LEGACY \
    LOG_LEVEL METRICS_ADDRESS NODE_NAME ONCE OTHER_NODES OUTPUT PACE POOL QUARANTINE RESERVE RULES_DIR \
    RUNTIME_ENDPOINT RUN_DIR SLOTS SNAPSHOT_DELAY SNAPSHOT_DIR UNMOUNT";

pub fn write(host: &Host, path: Option<PathBuf>) -> anyhow::Result<Outcome> {
    let now = Timestamp::now();
    let folder = format!("relight-report-{}", now.strftime("%Y%m%d-%H%M%S"));
    let path = path.unwrap_or_else(|| format!("{folder}.tar.gz").into());
    let archive = pack(&folder, now, &collect(host))?;

    // `create_new` follows no link, which matters for root in a folder such as /tmp.
    let mut file =
        fs_err::OpenOptions::new().write(true).create_new(true).mode(0o600).open(&path)?;
    if let Err(error) = file.write_all(&archive).and_then(|()| file.sync_all()) {
        fs_err::remove_file(&path)?;
        return Err(error.into());
    }
    durable::sync(durable::parent(&path))?;
    report::print(&format!(
        "Wrote {}.\nIt has no secret, key or volume data. It does name this node, and its pods, claims and paths.\n",
        text::printable(&path.to_string_lossy())
    ))?;
    Ok(Outcome::Fine)
}

/// Each file's name and content. What cannot be collected is noted in its file, and stops nothing.
fn collect(host: &Host) -> Vec<(String, String)> {
    let installed = daemon::installed(host);
    let mut commands =
        Vec::from(NODE_COMMANDS.map(|(file, line)| (file.to_owned(), line.to_owned())));
    for name in &installed {
        let own = |(file, line): (_, &str)| (format!("{name}/{file}"), line.replace("NAME", name));
        commands.extend(DAEMON_COMMANDS.map(own));
        if *name == daemon::ORPHAN_REAPER {
            commands.push(own(("quarantine.json", "NAME quarantine list -o json")));
        }
    }
    // `relight status` can wait for systemd and then for a daemon, and must have time to say so.
    let patient = Host { timeout: host.timeout.saturating_mul(3), ..host.clone() };
    let mut files = in_parallel(&commands, |(file, line)| {
        (file.clone(), output_of(if line.starts_with("relight ") { &patient } else { host }, line))
    });
    for name in installed.into_iter().chain([settings::SHARED]) {
        let content = match file::read(&settings::path(host, name)) {
            Ok(text) => public_settings(&text.unwrap_or_default()),
            Err(error) => format!("{error}\n"),
        };
        files.push((format!("settings/{name}.env"), content));
    }
    files
}

fn output_of(host: &Host, line: &str) -> String {
    let mut words = line.split(' ');
    let program = words.next().unwrap_or_default();
    match host.execute(program, &words.collect::<Vec<_>>()) {
        Ok(finished) if matches!(finished.status.code(), Some(0 | 3)) => finished.stdout,
        Ok(failed) => format!("{}`{line}`, {}: {}\n", failed.stdout, failed.status, failed.stderr),
        Err(failure) => format!("{failure}\n"),
    }
}

/// A settings file without its comments, and without any line that could hold a secret.
fn public_settings(text: &str) -> String {
    let is_public = |key: &str| {
        PUBLIC_SETTINGS.split(' ').any(|name| key.strip_prefix("RELIGHT_") == Some(name))
    };
    let show = |(number, line)| match line {
        Ok(Assignment { key, value }) if is_public(key) => format!("{key}={value}\n"),
        Ok(_) => format!("# Line {number} is left out, as it may hold a secret.\n"),
        Err(mistake) => format!("# Line {number} is left out: {mistake}.\n"),
    };
    file::parse(text).map(show).collect()
}

fn pack(folder: &str, time: Timestamp, files: &[(String, String)]) -> std::io::Result<Vec<u8>> {
    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::default()));
    for (name, content) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(content.len() as u64);
        header.set_mode(0o600);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(time.as_second().try_into().unwrap_or_default());
        archive.append_data(&mut header, format!("{folder}/{name}"), content.as_bytes())?;
    }
    archive.into_inner()?.finish()
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::unix::fs::MetadataExt;

    use super::*;
    use crate::testing::FakeNode;

    #[test]
    fn the_archive_is_private_has_the_evidence_and_has_none_of_the_planted_secrets() {
        let node = FakeNode::with_daemons_enabled();
        for path in [
            "/etc/kubernetes/admin.conf",
            "/etc/relight/csi-plugin.kubeconfig",
            "/etc/relight/backup.env",
            "/var/lib/relight/volumes/live/pvc-1/data/table",
            "/var/lib/relight/quarantine/item/data",
        ] {
            node.write(path, "hunter2");
        }
        node.write(
            "/etc/relight/relight.env",
            "# The password is hunter2\nRELIGHT_NODE_NAME=edge-1 # hunter2\nRELIGHT_TOKEN=hunter2\n\
             RELIGHT_SERVER=https://admin:hunter2@api\nhunter2==\ntoken: hunter2\n",
        );
        node.write("/units/csi-plugin.environment", "HTTPS_PROXY=http://me:hunter2@proxy");
        node.program(
            "findmnt",
            "case $* in *SOURCE*|*,OPTIONS*|*,FS-OPTIONS*) echo hunter2;; esac",
        );
        node.program("journalctl", "echo the journal of $1");
        node.program("pod-recovery", "echo it broke >&2; exit 1");

        let path = node.host.path("/report.tar.gz");
        write(&node.host, Some(path.clone())).unwrap();
        assert_eq!(path.metadata().unwrap().mode() & 0o777, 0o600);
        let mut all = String::new();
        let file = fs_err::File::open(&path).unwrap();
        for entry in tar::Archive::new(flate2::read::GzDecoder::new(file)).entries().unwrap() {
            let mut entry = entry.unwrap();
            all += &format!("{}\n", entry.path().unwrap().display());
            entry.read_to_string(&mut all).unwrap();
        }
        assert!(!all.contains("hunter2"), "{all}");
        for evidence in [
            "/csi-plugin/journal.txt\nthe journal of --unit=csi-plugin",
            "/csi-plugin/unit.txt\nLoadState=loaded",
            "/csi-plugin/status.json\n{",
            "/settings/relight.env\nRELIGHT_NODE_NAME=edge-1\n# Line 3 is left out",
            "`pod-recovery status -o json`, exit status: 1: it broke",
            "`uname -srvm` failed: it is not installed",
        ] {
            assert!(all.contains(evidence), "{evidence} is not in {all}");
        }
    }

    #[test]
    fn a_file_that_exists_is_not_replaced() {
        let node = FakeNode::new();
        node.write("/precious", "data");
        assert!(write(&node.host, Some(node.host.path("/precious"))).is_err());
        assert_eq!(node.read("/precious"), "data");
    }
}
