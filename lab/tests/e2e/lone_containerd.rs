//! A real containerd with no node around it. It has a mount namespace of its own, and all its files are in one
//! temporary folder.

use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};
use relight_lab::command::{self, Output};
use relight_lab::{Lab, SCRIPT, wait};
use tempfile::TempDir;

/// Every script runs in the temporary folder, and starts with this.
const PRELUDE: &str = r#"
    ctr() { command ctr --address "$PWD/socket" --namespace "${NS:-k8s.io}" "$@"; }
    meta=root/io.containerd.metadata.v1.bolt/meta.db
    metadata=root/io.containerd.snapshotter.v1.overlayfs/metadata.db
    layers=root/io.containerd.snapshotter.v1.overlayfs/snapshots
    blobs=root/io.containerd.content.v1.content/blobs/sha256
    digest() { sha256sum | cut -d' ' -f1; }
"#;

const CONFIG: &str = r#"cat >config.toml <<END
version = 2
root = "$PWD/root"
state = "$PWD/state"
disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.cri.v1.images", "io.containerd.cri.v1.runtime",
  "io.containerd.nri.v1.nri", "io.containerd.internal.v1.opt"]
grpc.address = "$PWD/socket"
END"#;

/// Makes `image.tar`, of three layers: a plain archive, a gzip one with every odd kind of entry, and a zstd one.
/// Two entries of the second aim at the folder `outside`.
const IMAGE: &str = r#"
    mkdir -p outside oci/blobs/sha256 1/bin 1/opaque 2/opaque 2/implied 3/app
    seq 50000 >1/bin/program; chmod 4755 1/bin/program; echo gone >1/gone; echo old >1/opaque/old
    tar -C 1 -cf 1.tar .; cp 1.tar 1.blob
    (cd 2; : >.wh.gone; : >opaque/.wh..wh..opq; : >empty; mkfifo pipe; ln -s "$OLDPWD/outside" out
     for file in opaque/new implied/file first up through; do echo "$file" >$file; done
     ln first second; truncate -s 2M sparse; echo end >>sparse
     tar -cPf ../2.tar --format=pax --sparse --transform "s,^up,../../../../../outside/up,;s,^through,out/through," \
       .wh.gone opaque empty pipe out implied/file first second sparse up through)
    gzip <2.tar >2.blob
    seq 9000 >3/app/code; tar -C 3 -cf 3.tar .; zstd -q <3.tar >3.blob
    blob() {
      cp $1 oci/blobs/sha256/$(digest <$1)
      printf '"mediaType":"application/vnd.oci.image.%s","digest":"sha256:%s","size":%s' $2 $(digest <$1) $(stat -c %s $1)
    }
    printf '{"architecture":"%s","os":"linux","rootfs":{"type":"layers","diff_ids":["sha256:%s","sha256:%s","sha256:%s"]}}' \
      $(dpkg --print-architecture) $(digest <1.tar) $(digest <2.tar) $(digest <3.tar) >config
    printf '{"schemaVersion":2,"config":{%s},"layers":[{%s},{%s},{%s}]}' $(blob config config.v1+json) \
      $(blob 1.blob layer.v1.tar) $(blob 2.blob layer.v1.tar+gzip) $(blob 3.blob layer.v1.tar+zstd) >manifest
    printf '{"schemaVersion":2,"manifests":[{%s,"annotations":{"io.containerd.image.name":"example.test/app:1"}}]}' \
      $(blob manifest manifest.v1+json) >oci/index.json
    echo '{"imageLayoutVersion":"1.0.0"}' >oci/oci-layout
    tar -C oci -cf image.tar oci-layout index.json blobs
"#;

/// A process that is killed when this is dropped.
pub struct Process(pub Child);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub struct Containerd {
    process: Option<Process>,
    /// The folder with `containerd` and `ctr`.
    programs: String,
    folder: TempDir,
}

/// Runs `test` with a new containerd 1, and then with a new containerd 2. Neither has an image yet.
pub fn with_each(test: fn(&mut Containerd) -> Result<()>) -> Result<()> {
    ["1", "2"].into_iter().try_for_each(|version| {
        let programs = command::run(Command::new(SCRIPT).args(["containerd", version]), b"")?;
        let mut containerd = Containerd { process: None, programs, folder: tempfile::tempdir()? };
        containerd.sh(&format!("{CONFIG}\n{IMAGE}"))?;
        containerd.start()?;
        test(&mut containerd).with_context(|| {
            let logs = containerd
                .try_sh("grep -v level=info *.log | tail -n 30")
                .map(|it| it.stdout)
                .unwrap_or_default();
            format!("with containerd {version}:\n{logs}")
        })
    })
}

impl Containerd {
    pub fn start(&mut self) -> Result<()> {
        // Whatever it makes in /run, despite its settings, stays in its own namespace.
        let script = "mount -t tmpfs none /run; exec containerd --config config.toml";
        self.process =
            Some(self.spawn(&format!("unshare --mount sh -ec '{script}'"), "containerd.log")?);
        wait::until("containerd answers", || self.sh("test -S socket; ctr version")).map(drop)
    }

    pub fn kill(&mut self) -> Result<()> {
        self.process = None;
        self.sh("rm -f socket").map(drop)
    }

    pub fn spawn(&self, line: &str, log: &str) -> Result<Process> {
        Ok(Process(self.shell(&format!("exec {line} >>{log} 2>&1"))?.stdin(Stdio::null()).spawn()?))
    }

    /// Runs `script`, in which `runtime-recovery` and `ctr` reach only this containerd. It has to succeed.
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
        let path =
            format!("{}:{}/usr/bin:{}", self.programs, stage.display(), std::env::var("PATH")?);
        let mut shell = Command::new(SCRIPT);
        shell.args(["aside", "sh", "-ec", &format!("{PRELUDE}{script}")]);
        shell.current_dir(folder).env("PATH", path);
        for (variable, name) in [
            ("RELIGHT_RUNTIME_ENDPOINT", "socket"),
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
