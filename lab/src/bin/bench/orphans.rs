//! Benchmarks of orphan-reaper: how fast it clears orphaned pod folders, its time to start, and its
//! memory.

use anyhow::{Result, ensure};
use relight_lab::{Lab, Namespace, manifests, spread};

use crate::usage::Usage;

/// A script that creates `$count` orphans, each like the folder of a pod that had a token, an
/// emptyDir and a claim.
const CREATE_ORPHANS: &str = r#"
    rm -rf /var/lib/bench; mkdir -p /var/lib/bench/pods; cd /var/lib/bench/pods
    each() { seq -f "0000-%06.0f/$1" "$count"; }
    for folder in containers/main plugins/kubernetes.io~empty-dir/tmp volumes/kubernetes.io~empty-dir/tmp \
        volumes/kubernetes.io~projected/token volumes/kubernetes.io~csi/pv/mount; do
      each $folder | xargs mkdir -p
    done
    for file in etc-hosts containers/main/1a2b3c4d plugins/kubernetes.io~empty-dir/tmp/ready \
        volumes/kubernetes.io~empty-dir/tmp/scratch; do
      each $file | xargs touch
    done
    cd /
"#;
const BENCH_FLAGS: &str = "--kubelet-root /var/lib/bench --cni-root /var/lib/bench/cni";

pub const NO_GRACE: &str = "echo RELIGHT_GRACE=0s >/etc/relight/orphan-reaper.env";

/// A script that leaves a pod's folder which the kubelet cannot clear.
pub fn orphan_with_data(number: usize) -> String {
    let folder = format!("/var/lib/kubelet/pods/dead-{number}/volume-subpaths/v/c/0");
    format!("mkdir -p {folder}; echo x >{folder}/x")
}

pub fn folders(Namespace { lab, .. }: &Namespace<'_>) -> Result<()> {
    let reaper = format!(
        "orphan-reaper run --once --grace 0s {BENCH_FLAGS} 2>/run/reaper.log; rmdir /var/lib/bench/pods"
    );
    for (count, rounds) in [(10_000, 5), (100_000, 1)] {
        let time = |command: &str| {
            seconds(lab, &format!("count={count}; {CREATE_ORPHANS} sync -f /"), command)
        };
        let mut pairs = Vec::new();
        for _ in 0..rounds {
            pairs.push((time(&reaper)?, time("rm -rf /var/lib/bench/pods")?));
        }
        println!("  {count} orphans, s: {}", spread::of(pairs.iter().map(|pair| pair.0)));
        println!("    rm -rf, s: {}", spread::of(pairs.iter().map(|pair| pair.1)));
        println!("    ratio: {}", spread::of(pairs.iter().map(|pair| pair.0 / pair.1)));
    }
    Ok(())
}

pub fn boot_and_memory(namespace: &Namespace<'_>) -> Result<()> {
    let lab = namespace.lab;
    let pods: Vec<_> = (0..20).map(|number| manifests::pod(&format!("app-{number}"))).collect();
    namespace.apply(&pods)?;
    namespace.await_ready(pods.len())?;
    // An orphan makes the daemon create its API client, so that the figure includes it.
    lab.sh(&format!("{}; {NO_GRACE}; systemctl restart orphan-reaper", orphan_with_data(1)))?;
    lab.await_log("orphan-reaper", "to quarantine")?;
    println!("  idle memory, MiB: {:.2}", Usage::of(lab, "orphan-reaper")?.resident);

    // Create 250 pod folders, each with a valid volume record and copies of a real pod's CNI files.
    lab.sh(&format!(
        r#"count=250; {CREATE_ORPHANS} cd /var/lib/bench; cp -a /var/lib/kubelet/*_state /var/lib/kubelet/pki .
        mkdir -p cni/results cni/networks/lab; real=$(ls /var/lib/cni/results/lab-* | head -1); n=0
        for pod in pods/*; do
          n=$((n + 1)); id=$(printf %064x $n)
          echo '{{"driverName":"d","volumeHandle":"h"}}' >$pod/volumes/kubernetes.io~csi/pv/vol_data.json
          cp $real cni/results/lab-$id-eth0; cp $real cni/results/cni-loopback-$id-lo
          printf '%s\r\neth0' $id >cni/networks/lab/10.88.1.$n
        done"#
    ))?;
    for (label, flags) in
        [("250 pods", BENCH_FLAGS), ("no pods", "--kubelet-root /absent --cni-root /absent")]
    {
        let start = format!(
            "systemd-run -q --collect -u early -p Type=notify orphan-reaper run {flags} --runtime-endpoint /run/absent.sock
             systemctl show early -P ExecMainStartTimestampMonotonic -P ActiveEnterTimestampMonotonic
             systemctl stop early"
        );
        let sample = |_| {
            let times = lab.sh(&start)?.lines().map(str::parse).collect::<Result<Vec<f64>, _>>()?;
            ensure!(times.len() == 2, "{times:?}");
            Ok((times[1] - times[0]).abs() / 1000.0)
        };
        println!(
            "  start to ready with {label}, ms: {}",
            spread::of((0..11).map(sample).collect::<Result<Vec<_>>>()?)
        );
    }
    Ok(())
}

/// How long `command` takes on the node, after `setup`.
fn seconds(lab: &Lab, setup: &str, command: &str) -> Result<f64> {
    let script =
        format!("{setup}\nstart=$(date +%s%N); {command}; echo $(($(date +%s%N) - start))");
    Ok(lab.sh(&script)?.parse::<f64>()? / 1e9)
}
