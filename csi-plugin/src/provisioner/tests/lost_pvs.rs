//! A PV that a restore has lost is made again, and one that went in any other way is not.

use std::fs;

use super::*;
use crate::pool::Record;
use crate::provisioner::act;
use crate::{recover, stop_mark};

const COUNTER: &str = "csi-node-here";

type Backup = BTreeMap<String, Value>;

fn object(kind: &str, name: &str, uid: &str) -> Value {
    json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name, "uid": uid}})
}

impl Cluster {
    /// The claim `first` is bound and tracked. The backup is from before it was made.
    async fn with_tracked_volume() -> (Self, Backup) {
        let cluster = Self::with_volume().await;
        cluster.store().put(object("Namespace", "n", "namespace"));
        cluster.store().put(object("ConfigMap", COUNTER, "counter"));
        let mut backup = cluster.backup();
        backup.retain(|name, _| name != PV && name != "first");
        cluster.track().await.unwrap();
        (cluster, backup)
    }

    fn restore_tasks(&self) -> Vec<Task> {
        decide::for_restores(&self.pvs().iter().collect::<Vec<_>>(), "here", None)
    }

    async fn track(&self) -> Result<(), String> {
        for task in self.restore_tasks() {
            self.execute(&task).await?;
        }
        Ok(())
    }

    async fn record(&self) -> Record {
        self.driver.change(&id(), |pool, id| Ok(pool.get(id)?.record)).await.unwrap()
    }

    fn assert_reserved(&self) {
        let spec = &self.backup()[PV]["spec"];
        assert_eq!(spec["persistentVolumeReclaimPolicy"], "Retain");
        assert_eq!([&spec["claimRef"]["name"], &spec["claimRef"]["uid"]], ["first", ""]);
    }

    /// The data stays without a PV, and a new claim of the old name gets a volume of its own.
    async fn assert_not_made_again(&self) {
        self.track().await.unwrap();
        assert!(self.pvs().is_empty() && self.has_data());
        self.store().put(claim("first", "2"));
        self.reconcile().await.unwrap();
        assert_eq!(self.pvs()[0].metadata.name.as_deref(), Some("pvc-2"));
    }

    async fn recover_all(&self) -> (Vec<VolumeId>, String) {
        let pvs = self.pvs();
        let choose = self.driver.read(move |pools| Ok(recover::choose(pools, &pvs, "here")));
        let (chosen, left_out) = choose.await.unwrap().unwrap();
        (chosen, left_out.join("\n"))
    }
}

#[tokio::test]
async fn a_lost_pv_is_made_again_after_each_restore_whatever_its_policy_was() {
    let (cluster, backup) = Cluster::with_tracked_volume().await;
    for uid in ["2", "3"] {
        cluster.restore(&backup);
        cluster.track().await.unwrap();
        cluster.assert_reserved();
        cluster.bind("first", uid);
        cluster.reconcile().await.unwrap();
        cluster.track().await.unwrap();
        assert_eq!(cluster.problems().await, "");
    }
}

#[tokio::test]
async fn a_claim_that_comes_before_its_pv_gets_no_empty_volume() {
    let (cluster, backup) = Cluster::with_tracked_volume().await;
    cluster.restore(&backup);
    cluster.store().put(claim("first", "2"));
    let planned = cluster.tasks(None);
    assert!(cluster.reconcile().await.unwrap_err().contains("pvc-1 may hold its data"));
    cluster.track().await.unwrap();
    cluster.execute(&planned[0]).await.unwrap_err();
    cluster.reconcile().await.unwrap();
    cluster.assert_reserved();
    assert!(!cluster.folder.path().join("pool/live/pvc-2").exists());
}

#[tokio::test]
async fn a_watch_that_lags_does_not_hide_a_restore_or_end_the_tracking() {
    let (cluster, backup) = Cluster::with_tracked_volume().await;
    let before = cluster.restore_tasks();
    cluster.restore(&backup);
    let after = cluster.restore_tasks();
    for task in before.iter().chain(&after) {
        cluster.execute(task).await.unwrap();
        cluster.assert_reserved();
    }
    assert!(cluster.record().await.tracking.is_some());
}

#[tokio::test]
async fn a_pv_that_was_removed_unseen_is_not_made_again_even_by_a_later_restore() {
    let (cluster, backup) = Cluster::with_tracked_volume().await;
    cluster.store().objects.retain(|name, _| name != PV && name != "first");
    cluster.track().await.unwrap();
    cluster.restore(&backup);
    cluster.assert_not_made_again().await;
}

#[tokio::test]
async fn a_volume_whose_claim_or_pv_was_deleted_is_not_bound_after_a_restore() {
    for deleted in ["first", PV] {
        let (cluster, backup) = Cluster::with_tracked_volume().await;
        cluster.terminate(deleted);
        cluster.reconcile().await.unwrap();
        cluster.track().await.unwrap();
        cluster.restore(&backup);
        cluster.assert_not_made_again().await;
    }
}

#[tokio::test]
async fn a_pv_that_was_made_again_and_then_deleted_stays_deleted() {
    let (cluster, backup) = Cluster::with_tracked_volume().await;
    cluster.restore(&backup);
    cluster.track().await.unwrap();
    cluster.store().objects.remove(PV).unwrap();
    cluster.assert_not_made_again().await;
}

#[tokio::test]
async fn nothing_is_bound_in_another_namespace_or_cluster() {
    for replaced in ["n", COUNTER] {
        let (cluster, mut backup) = Cluster::with_tracked_volume().await;
        backup.get_mut(replaced).unwrap()["metadata"]["uid"] = "another".into();
        cluster.restore(&backup);
        cluster.assert_not_made_again().await;
    }
}

#[tokio::test]
async fn a_pv_that_waits_for_its_claim_goes_with_its_namespace_and_the_data_stays() {
    let (cluster, backup) = Cluster::with_tracked_volume().await;
    cluster.restore(&backup);
    for _ in 0..2 {
        cluster.track().await.unwrap();
        cluster.assert_reserved();
    }
    cluster.terminate("n");
    cluster.track().await.unwrap();
    cluster.assert_not_made_again().await;
}

#[tokio::test]
async fn a_stop_or_a_blind_mount_casts_doubt_until_the_daemon_has_seen_the_cluster_again() {
    for (is_stop, is_seen_again) in [(true, false), (true, true), (false, false), (false, true)] {
        let (cluster, backup) = Cluster::with_tracked_volume().await;
        if is_stop {
            stop_mark::set(cluster.driver.config()).unwrap();
        } else {
            cluster.mount().await;
        }
        if is_seen_again {
            cluster.reconcile().await.unwrap();
            cluster.track().await.unwrap();
        }
        cluster.restore(&backup);
        cluster.track().await.unwrap();
        assert_eq!(cluster.pvs().len(), usize::from(is_seen_again), "{is_stop}");
    }
}

#[tokio::test]
async fn a_pv_that_cannot_be_made_yet_is_made_later() {
    let (cluster, backup) = Cluster::with_tracked_volume().await;
    cluster.restore(&backup);
    cluster.store().forbidden = Some("persistentvolumes");
    cluster.track().await.unwrap_err();
    cluster.store().forbidden = None;
    cluster.track().await.unwrap();
    cluster.assert_reserved();
}

#[tokio::test]
async fn an_old_credential_is_told_to_run_setup_and_the_record_then_gains_the_namespace() {
    let cluster = Cluster::with_volume().await;
    cluster.store().put(object("Namespace", "n", "namespace"));
    cluster.store().forbidden = Some(COUNTER);
    assert!(cluster.track().await.unwrap_err().contains("403"));
    let refusal = common::api::Error::Refused { code: 403, message: String::new() };
    let problem = act::problem(&cluster.restore_tasks()[0], &refusal.into()).unwrap();
    assert!(!problem.needs_attention() && problem.command.unwrap() == "csi-plugin setup");

    cluster.store().forbidden = None;
    cluster.store().put(object("ConfigMap", COUNTER, "counter"));
    cluster.track().await.unwrap();
    assert_eq!(cluster.record().await.tracking.unwrap().namespace_uid, "namespace");
    let settled = cluster.backup();
    cluster.track().await.unwrap();
    assert_eq!(cluster.backup(), settled);
}

#[tokio::test]
async fn recover_all_takes_each_volume_without_a_pv_unless_it_was_deleted_or_is_ambiguous() {
    let cluster = Cluster::with_volume().await;
    assert_eq!(cluster.recover_all().await, (vec![], String::new()));
    let present = cluster.backup();
    cluster.restore(&Backup::new());
    assert_eq!(cluster.recover_all().await, (vec![id()], String::new()));

    let live = cluster.folder.path().join("pool/live");
    fs::create_dir(live.join("copy")).unwrap();
    fs::copy(live.join(PV).join("volume.json"), live.join("copy/volume.json")).unwrap();
    let (chosen, left_out) = cluster.recover_all().await;
    assert!(chosen.is_empty() && left_out.contains("a claim of the same name"), "{left_out}");
    fs::write(live.join("copy/volume.json"), "").unwrap();

    cluster.restore(&present);
    cluster.terminate("first");
    cluster.reconcile().await.unwrap();
    cluster.restore(&Backup::new());
    let (chosen, left_out) = cluster.recover_all().await;
    assert!(chosen.is_empty() && left_out.contains("its claim was deleted"), "{left_out}");
    assert!(left_out.contains("The volume copy is left out."), "{left_out}");
}
