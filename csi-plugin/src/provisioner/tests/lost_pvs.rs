//! A PV that a restore has lost is made again, and one that went in any other way is not.

use std::fs;

use super::*;
use crate::pool::{PoolConfig, Record};
use crate::provisioner::act;
use crate::{recover, stop_mark};

const COUNTER: &str = "csi-node-here";

pub(super) type Backup = BTreeMap<String, Value>;

fn object(kind: &str, name: &str, uid: &str) -> Value {
    json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name, "uid": uid}})
}

impl Cluster {
    /// The claim `first` is bound and tracked. The backup is from before it was made.
    pub(super) async fn with_tracked_volume() -> (Self, Backup) {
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

    async fn with_reserved_pv() -> Self {
        let (cluster, backup) = Self::with_tracked_volume().await;
        cluster.restore(&backup);
        cluster.track().await.unwrap();
        cluster
    }

    fn in_volume(&self, name: &str) -> std::path::PathBuf {
        self.folder.path().join("pool/live").join(PV).join(name)
    }

    async fn recover_all(&self) -> (Vec<VolumeId>, String) {
        let pvs = self.pvs();
        let choose = self
            .driver
            .read(move |pools| Ok(recover::choose(std::slice::from_ref(pools), &pvs, "here")));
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
        cluster.track().await.unwrap();
        assert_eq!(cluster.recover_all().await.0.len(), usize::from(replaced == COUNTER));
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
    assert!(cluster.problems().await.contains("waits for the claim n/first"));
    cluster.terminate("n");
    cluster.track().await.unwrap();
    assert!(cluster.recover_all().await.1.contains("its namespace has gone"));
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
async fn a_claim_waits_for_its_held_volume_in_another_pool() {
    let (mut cluster, backup) = Cluster::with_tracked_volume().await;
    stop_mark::set(cluster.driver.config()).unwrap();
    cluster.restore(&backup);
    cluster.track().await.unwrap();
    cluster.switch_to_a_named_pool();
    cluster.store().put(claim("first", "2"));
    assert!(cluster.reconcile().await.unwrap_err().contains("has taken its volume"));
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

#[tokio::test]
async fn after_a_stop_the_claim_waits_until_a_person_has_chosen() {
    for wants_data in [true, false] {
        let (cluster, backup) = Cluster::with_tracked_volume().await;
        stop_mark::set(cluster.driver.config()).unwrap();
        cluster.restore(&backup);
        cluster.store().put(claim("first", "2"));
        for _ in 0..3 {
            cluster.track().await.unwrap();
            let why = cluster.reconcile().await.unwrap_err();
            assert!(why.contains("recover pvc-1") && why.contains("ignore-volume=pvc-1"), "{why}");
            assert!(cluster.pvs().is_empty());
        }
        if wants_data {
            let mut pv = Cluster::with_reserved_pv().await.backup()[PV].clone();
            pv["metadata"]["uid"] = "recovered".into();
            cluster.store().put(pv);
            cluster.bind("first", "2");
            cluster.reconcile().await.unwrap();
            cluster.track().await.unwrap();
            assert!(!cluster.record().await.tracking.unwrap().held);
        } else {
            let annotations = json!({"relight.dev/ignore-volume": PV});
            cluster.patch("first", json!({"metadata": {"annotations": annotations}}));
            cluster.reconcile().await.unwrap();
            assert_eq!(cluster.pvs()[0].metadata.name.as_deref(), Some("pvc-2"));
            assert!(cluster.has_data() && cluster.record().await.tracking.is_none());
        }
    }
}

#[tokio::test]
async fn a_pv_is_not_withdrawn_in_a_dry_run_or_once_it_points_at_another_namespace() {
    let mut cluster = Cluster::with_reserved_pv().await;
    cluster.terminate("n");
    cluster.patch(PV, json!({"spec": {"claimRef": {"namespace": "other"}}}));
    cluster.track().await.unwrap();
    cluster.assert_reserved();

    cluster.patch(PV, json!({"spec": {"claimRef": {"namespace": "n"}}}));
    let config = PoolConfig { dry_run: true, ..cluster.driver.config().clone() };
    cluster.restart_with(config);
    assert!(cluster.track().await.unwrap_err().contains("dry run"));
    cluster.assert_reserved();
}

#[tokio::test]
async fn a_claim_that_does_not_fit_its_pv_is_told_why() {
    let cluster = Cluster::with_reserved_pv().await;
    for (spec, words) in [
        (json!({"resources": {"requests": {"storage": "1Gi"}}}), "a larger size"),
        (json!({"accessModes": ["ReadWriteOncePod"]}), "another access mode"),
        (json!({"volumeMode": "Block"}), "another volume mode"),
    ] {
        cluster.store().put(claim("first", "2"));
        cluster.reconcile().await.unwrap();
        cluster.patch("first", json!({"spec": spec}));
        assert!(cluster.reconcile().await.unwrap_err().contains(words));
    }
}

#[tokio::test]
async fn a_claim_that_a_pod_owns_is_not_tracked() {
    let cluster = Cluster::with_volume().await;
    cluster.store().put(object("Namespace", "n", "namespace"));
    cluster.store().put(object("ConfigMap", COUNTER, "counter"));
    let owner = json!({"apiVersion": "v1", "kind": "Pod", "name": "p", "uid": "p"});
    cluster.patch("first", json!({"metadata": {"ownerReferences": [owner]}}));
    let before = cluster.backup();
    cluster.track().await.unwrap();
    assert!(cluster.record().await.tracking.is_none() && cluster.backup() == before);
}

#[tokio::test]
async fn a_record_that_cannot_be_written_holds_up_no_other_and_raises_the_count_no_further() {
    let cluster = Cluster::with_volume().await;
    cluster.store().put(object("Namespace", "n", "namespace"));
    cluster.store().put(object("ConfigMap", COUNTER, "counter"));
    cluster.store().put(claim("second", "2"));
    cluster.reconcile().await.unwrap();
    cluster.patch("pvc-2", json!({"status": {"phase": "Bound"}}));
    let temporary = cluster.in_volume(".volume.json.new");
    fs::create_dir(&temporary).unwrap();
    for _ in 0..5 {
        cluster.track().await.unwrap_err();
    }
    assert_eq!(cluster.backup()[COUNTER]["data"]["count"], "2");
    let second = fs::read_to_string(cluster.in_volume("../pvc-2/volume.json")).unwrap();
    assert!(second.contains("namespaceUid"));

    // A power cut in the middle of the write leaves this file, and the next pass replaces it.
    fs::remove_dir(&temporary).unwrap();
    fs::write(&temporary, "{").unwrap();
    cluster.track().await.unwrap();
    assert!(cluster.record().await.tracking.unwrap().count == 2 && !temporary.exists());
}

#[tokio::test]
async fn a_volume_that_cannot_be_read_blocks_new_ones_unless_its_record_is_damaged() {
    let (cluster, backup) = Cluster::with_tracked_volume().await;
    cluster.restore(&backup);
    cluster.store().put(claim("first", "2"));
    fs::create_dir(cluster.in_volume("moved-to")).unwrap();
    cluster.track().await.unwrap_err();
    assert!(cluster.reconcile().await.unwrap_err().contains("cannot be read"));
    assert!(cluster.backup()["first"]["metadata"]["annotations"][objects::SELECTED_NODE] == "here");

    fs::write(cluster.in_volume("volume.json"), "").unwrap();
    cluster.assert_not_made_again().await;
}

#[tokio::test]
async fn with_a_backup_from_before_setup_the_claim_is_told_to_recover_first() {
    let (cluster, backup) = Cluster::with_tracked_volume().await;
    cluster.restore(&backup);
    cluster.store().forbidden = Some(COUNTER);
    cluster.store().put(claim("first", "2"));
    cluster.track().await.unwrap_err();
    assert!(cluster.reconcile().await.unwrap_err().contains("first run `csi-plugin recover pvc-1"));
}

#[tokio::test]
async fn a_claim_from_before_it_was_bound_gets_no_volume_that_it_has_given_up() {
    for (is_given_to_another, is_stopped) in [(false, false), (true, false), (true, true)] {
        let (cluster, mut backup) = Cluster::with_tracked_volume().await;
        backup.insert("first".into(), claim("first", "1"));
        cluster.set_policy("Retain");
        cluster.reconcile().await.unwrap();
        cluster.release("first");
        if is_given_to_another {
            cluster.bind("second", "2");
        }
        cluster.reconcile().await.unwrap();
        cluster.track().await.unwrap();
        if is_stopped {
            stop_mark::set(cluster.driver.config()).unwrap();
        }
        cluster.restore(&backup);
        cluster.track().await.unwrap();
        assert!(cluster.reconcile().await.unwrap_err().contains("given to another claim"));
        let owner = |pv| objects::claim_of(pv).and_then(|it| it.name.clone());
        assert!(cluster.pvs().iter().all(|pv| owner(pv).unwrap() == "second"));
    }
}

#[tokio::test]
async fn a_claim_that_asks_for_an_empty_volume_never_gets_its_old_one() {
    let (cluster, mut backup) = Cluster::with_tracked_volume().await;
    let mut pending = claim("first", "1");
    pending["metadata"]["annotations"]["relight.dev/ignore-volume"] = PV.into();
    backup.insert("first".into(), pending);
    stop_mark::set(cluster.driver.config()).unwrap();
    cluster.restore(&backup);
    cluster.track().await.unwrap();
    assert!(cluster.reconcile().await.unwrap_err().contains("delete the claim, apply it again"));
    assert!(cluster.pvs().is_empty());
}

#[tokio::test]
async fn a_claim_waits_if_a_restore_has_taken_its_pv_back_to_an_earlier_claim() {
    for was_released in [true, false] {
        let (cluster, _) = Cluster::with_tracked_volume().await;
        cluster.set_policy("Retain");
        if was_released {
            cluster.release("first");
        }
        cluster.reconcile().await.unwrap();
        let backup = cluster.backup();
        cluster.bind("second", "2");
        cluster.reconcile().await.unwrap();
        cluster.track().await.unwrap();
        cluster.restore(&backup);
        cluster.store().put(claim("second", "3"));
        for words in ["may hold its data", "ignore-volume=pvc-1", "ignore-volume=pvc-1"] {
            let why = cluster.reconcile().await.unwrap_err();
            assert!(why.contains(words) && cluster.pvs().len() == 1, "{why}");
            cluster.track().await.unwrap();
        }
        assert!(cluster.problems().await.contains("gives the volume back to n/second"));
    }
}

#[tokio::test]
async fn a_claim_that_is_made_again_before_the_daemon_has_seen_its_deletion_does_not_wait() {
    let (cluster, _) = Cluster::with_tracked_volume().await;
    cluster.store().put(claim("first", "2"));
    cluster.reconcile().await.unwrap();
    assert_eq!(cluster.pvs().len(), 2);
}

#[tokio::test]
async fn a_claim_from_before_it_was_bound_does_not_hide_its_deleted_volume() {
    let (cluster, mut backup) = Cluster::with_tracked_volume().await;
    backup.insert("first".into(), claim("first", "1"));
    cluster.release("first");
    cluster.assert_deleted().await;
    cluster.restore(&backup);
    assert!(cluster.reconcile().await.unwrap_err().contains("has since been deleted"));
    assert!(!cluster.has_data());
}
