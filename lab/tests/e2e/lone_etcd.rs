//! A real etcd with no node around it, set up by the real kubeadm. It has a network of its own, and all its
//! files are on a tmpfs that only it and the test's scripts see.

use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use relight_lab::command::{self, Output};
use relight_lab::{Lab, SCRIPT, wait};
use tempfile::TempDir;

use crate::lone_containerd::Process;

/// Every script runs in the temporary folder, and starts with this.
const PRELUDE: &str = r#"
    pki=$PWD/etc/kubernetes/pki; member=var/lib/etcd/member; db=$member/snap/db
    ctl() { etcdctl --cacert $pki/etcd/ca.crt --cert $pki/etcd/healthcheck-client.crt --key $pki/etcd/healthcheck-client.key --endpoints https://127.0.0.1:2379 "$@"; }
    write() { for n in $(seq $2); do printf '%0900d' $n | tr 0 x | ctl put /registry/secrets/$1/$n >/dev/null; done; }
    keys() { ctl get --prefix /registry -w fields | grep -v 'RaftTerm\|MemberID' | sha256sum; }
    revision() { ctl get none -w fields | awk '/"Revision"/ { print $3 }'; }
    zero() { dd if=/dev/zero of=$1 bs=4096 seek=$2 count=${3:-1} conv=notrunc status=none; }
    garble() { head -c $(stat -c %s $1) /dev/urandom >garbage; cat garbage >$1; rm garbage; }
    wal() { ls $member/wal/*.wal | tail -n ${1:-1} | head -n 1; }
    setup() {
      for phase in "$@"; do kubeadm --rootfs $PWD init phase $phase --config /kubeadm.yaml >/dev/null; done
      sed -i "s,\([= ]\)/\(etc/kubernetes\|var/lib/etcd\),\1$PWD/\2," etc/kubernetes/manifests/etcd.yaml
    }
"#;

const SETUP: &str = r#"
    ip link set lo up; ip address add 192.0.2.10 dev lo; mkdir -p var/lib/kubelet/pki var/lib/kubelet/pods
    cat >kubeadm.yaml <<END
apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
localAPIEndpoint: {advertiseAddress: 192.0.2.10}
nodeRegistration: {name: node1, criSocket: "unix:///none"}
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: $(kubeadm version -o short)
encryptionAlgorithm: ECDSA-P256
etcd: {local: {imageTag: 3.5.30-0}}
END
    setup 'certs all' 'kubeconfig all' 'etcd local'
"#;

/// What the kubelet would run, but with a `.snap` file after every 5 writes, and with quicker elections.
const ETCD: &str = "etcd $(sed -n 's/^ *- --/--/p' etc/kubernetes/manifests/etcd.yaml) \
    --snapshot-count=5 --heartbeat-interval=20 --election-timeout=200 --log-level=error";

pub struct Etcd {
    process: Option<Process>,
    /// It holds the namespaces.
    holder: Process,
    programs: String,
    folder: TempDir,
}

/// Runs `test` with a new etcd, which runs and has the Node `node1`.
pub fn with_etcd(test: impl FnOnce(&mut Etcd) -> Result<()>) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let hold = r#"mount -t tmpfs -o size=3g none "$0"; : >"$0/mounted"; exec sleep infinity"#;
    let holder = Command::new("unshare")
        .args(["--mount", "--net", "sh", "-ec", hold])
        .arg(folder.path())
        .spawn()?;
    let mounted = format!("/proc/{}/root{}/mounted", holder.id(), folder.path().display());
    let programs = command::run(Command::new(SCRIPT).arg("etcd-programs"), b"")?;
    let mut etcd = Etcd { process: None, holder: Process(holder), programs, folder };
    wait::until("the tmpfs is mounted", || Ok(fs_err::metadata(&mounted)?))?;
    etcd.sh(SETUP)?;
    let started = etcd.start().and_then(|()| etcd.sh("ctl put /registry/minions/node1 node"));
    started.and_then(|_| test(&mut etcd)).with_context(|| {
        etcd.try_sh("grep -v -e '^ ' -e '^$' *.log | tail -n 12 | cut -c -600")
            .map(|it| it.stdout)
            .unwrap_or_default()
    })
}

impl Etcd {
    /// Starts etcd, and does not wait for it.
    pub fn launch(&self) -> Result<Process> {
        self.spawn(ETCD, "etcd.log")
    }

    /// Fails if etcd ends, or does not take a write.
    pub fn start(&mut self) -> Result<()> {
        let mut process = self.launch()?;
        let has_started = wait::until("etcd answers", || {
            let has_ended = process.0.try_wait()?.is_some();
            if has_ended {
                Ok(false)
            } else {
                self.sh("test -n \"$(ss -Htl sport = :2379)\"; ctl --command-timeout=1s get none")
                    .map(|_| true)
            }
        })?;
        ensure!(has_started, "etcd has ended");
        self.process = Some(process);
        self.sh("ctl lease grant 600").map(drop)
    }

    pub fn kill(&mut self) {
        self.process = None;
    }

    pub fn spawn(&self, line: &str, log: &str) -> Result<Process> {
        self.run_beside(&format!("exec {line} >>{log} 2>&1"))
    }

    pub fn run_beside(&self, script: &str) -> Result<Process> {
        Ok(Process(self.shell(script)?.stdin(Stdio::null()).spawn()?))
    }

    /// Runs `script`, in which `etcd-recovery` and `ctl` reach only this etcd. It has to succeed.
    pub fn sh(&self, script: &str) -> Result<String> {
        command::run(&mut self.shell(script)?, b"")
    }

    pub fn try_sh(&self, script: &str) -> Result<Output> {
        command::attempt(&mut self.shell(script)?, b"")
    }

    /// Fails unless `script` prints `expected`.
    pub fn prints(&self, script: &str, expected: &str) -> Result<()> {
        let found = self.sh(script)?;
        ensure!(found == expected, "`{script}` printed:\n{found}\nand not:\n{expected}");
        Ok(())
    }

    fn shell(&self, script: &str) -> Result<Command> {
        let (folder, stage) = (self.folder.path(), Lab::stage()?);
        let path = format!("{}/usr/bin:{}", stage.display(), std::env::var("PATH")?);
        let links = format!(
            "cd {}; [ -e bin ] || {{ mkdir bin; ln -s {} bin/; }}; PATH=$PWD/bin:$PATH:/usr/sbin",
            folder.display(),
            self.programs
        );
        let mut shell = Command::new(SCRIPT);
        shell.args([
            "aside",
            "nsenter",
            "--mount",
            "--net",
            "--target",
            &self.holder.0.id().to_string(),
        ]);
        shell
            .args(["sh", "-ec", &format!("{links}{PRELUDE}{script}")])
            .env("PATH", path)
            .env("RELIGHT_NODE_NAME", "node1");
        for (variable, name) in [
            ("RELIGHT_KUBERNETES_DIR", "etc/kubernetes"),
            ("RELIGHT_KUBELET_ROOT", "var/lib/kubelet"),
            ("RELIGHT_STATE_DIR", "relight"),
            ("RELIGHT_STATUS_DIR", "status"),
            ("RELIGHT_CONFIG_DIR", "settings"),
            ("RELIGHT_KUBECONFIG", "no-kubeconfig"),
        ] {
            shell.env(variable, folder.join(name));
        }
        Ok(shell)
    }
}
