//! Old cluster state never deletes newer data, and new cluster state still does.

use super::lost_pvs::Backup;
use super::*;
use crate::pool::Pool;
use crate::provisioner::binding::REVISION;
use crate::provisioner::unseen_use;
use crate::volume::deleted;

const OLDER: &str = "older than its volume";

fn target(pv: &str) -> String {
    format!("/kubernetes.io~csi/{pv}/mount")
}

impl Cluster {
    /// The record has the claim `first` as deleted, and a restore has brought it back. The backup has its PV released.
    async fn with_claim_brought_back() -> (Self, Backup) {
        let cluster = Self::with_volume().await;
        let before_the_slip = cluster.backup();
        cluster.terminate("first");
        cluster.reconcile().await.unwrap();
        cluster.release("first");
        let after_the_slip = cluster.backup();
        cluster.restore(&before_the_slip);
        (cluster, after_the_slip)
    }

    /// What the Node service does before it mounts the PV of this name, while the watches do not work.
    async fn mount_through(&self, pv: &str) {
        let (driver, target) = (self.driver.clone(), target(pv));
        let pv = unseen_use::read_pv(&driver, &self.credential, &target).await;
        let mark = move |pool: &_, id: &_| unseen_use::mark(&driver, pool, id, pv.as_ref());
        self.driver.change(&id(), mark).await.unwrap();
    }

    /// The same, while the daemon cannot read the PV either.
    pub(super) async fn mount(&self) {
        self.store().forbidden = Some(PV);
        self.mount_through(PV).await;
        self.store().forbidden = None;
    }

    /// The watches start soon after a mount, but no PV is compared with its record yet.
    async fn start_watches(&self, pv: &str) {
        self.driver.set_sees_cluster(true);
        let (driver, credential) = (self.driver.clone(), self.credential.clone());
        unseen_use::unmark_if_watches_start(driver, credential, id(), target(pv)).await;
    }

    /// While it is full, the record cannot be written.
    fn set_pool_full(&self, is_full: bool) {
        let draft = self.folder.path().join("pool/live").join(PV).join(".volume.json.new");
        if is_full { std::fs::create_dir(draft) } else { std::fs::remove_dir(draft) }.unwrap();
    }

    /// Runs the command that `status` gives.
    async fn accept(&self) {
        let problem = self.problems().await;
        let (_, value) = problem.split_once(&format!("pv {PV} {REVISION}=")).unwrap();
        self.patch(PV, json!({"metadata": {"annotations": {REVISION: value}}}));
    }
}

#[tokio::test]
async fn a_released_pv_from_before_the_next_claim_deletes_nothing_until_it_is_accepted() {
    let cluster = Cluster::with_volume().await;
    cluster.release("first");
    let backup = cluster.backup();
    // With the policy left at Delete, so that only the claim tells the two states apart.
    cluster.bind("second", "2");
    cluster.reconcile().await.unwrap();
    cluster.terminate("second");
    cluster.reconcile().await.unwrap();

    cluster.restore(&backup);
    cluster.assert_kept("last used by the claim n/second").await;
    cluster.accept().await;
    cluster.assert_deleted().await;
}

#[tokio::test]
async fn a_terminating_claim_does_not_get_its_volume_back_from_the_next() {
    let cluster = Cluster::with_volume().await;
    cluster.terminate("first");
    cluster.reconcile().await.unwrap();
    let backup = cluster.backup();
    cluster.set_policy("Retain");
    cluster.release("first");
    cluster.bind("second", "2");
    cluster.reconcile().await.unwrap();

    cluster.restore(&backup);
    cluster.assert_kept(OLDER).await;
    cluster.release("first");
    cluster.assert_kept(OLDER).await;

    cluster.set_policy("Retain");
    cluster.accept().await;
    cluster.reconcile().await.unwrap();
    assert!(cluster.has_data() && cluster.problems().await.is_empty());
}

#[tokio::test]
async fn a_restore_does_not_undo_retain_but_a_person_can() {
    let cluster = Cluster::with_volume().await;
    let backup = cluster.backup();
    cluster.set_policy("Retain");
    cluster.reconcile().await.unwrap();
    let present = cluster.backup();

    cluster.restore(&backup);
    cluster.assert_kept("with policy Retain").await;
    cluster.release("first");
    cluster.assert_kept(OLDER).await;

    cluster.restore(&present);
    cluster.set_policy("Delete");
    cluster.release("first");
    cluster.assert_deleted().await;
}

#[tokio::test]
async fn a_claim_that_was_deleted_only_in_the_old_state_keeps_its_data() {
    let cluster = Cluster::with_volume().await;
    let before_the_slip = cluster.backup();
    cluster.terminate("first");
    cluster.reconcile().await.unwrap();
    let after_the_slip = cluster.backup();
    cluster.restore(&before_the_slip);
    cluster.reconcile().await.unwrap();

    cluster.restore(&after_the_slip);
    // The PV is still Bound, and no claim in the watch shows that it is about to be released.
    cluster.store().objects.remove("first");
    assert!(cluster.reconcile().await.unwrap_err().contains(OLDER));
    cluster.patch(PV, json!({"status": {"phase": "Released"}}));
    cluster.assert_kept(OLDER).await;
}

#[tokio::test]
async fn a_volume_that_was_recovered_is_safe_from_its_former_pv() {
    for policy in ["Delete", "Retain"] {
        let cluster = Cluster::with_volume().await;
        cluster.set_policy(policy);
        cluster.release("first");
        let backup = cluster.backup();
        cluster.replace_pv("recovered");
        cluster.set_policy("Retain");
        cluster.bind("first", "2");
        cluster.reconcile().await.unwrap();

        cluster.restore(&backup);
        cluster.assert_kept(OLDER).await;
    }
}

#[tokio::test]
async fn a_pv_that_was_written_by_hand_protects_the_volume_too() {
    let cluster = Cluster::with_volume().await;
    cluster.release("first");
    let backup = cluster.backup();
    cluster.replace_pv("by-hand");
    cluster.patch(PV, json!({"spec": {"nodeAffinity": null}}));
    cluster.bind("second", "2");
    cluster.reconcile().await.unwrap();

    cluster.restore(&backup);
    cluster.assert_kept(OLDER).await;
}

#[tokio::test]
async fn a_restore_that_loses_the_second_pv_deletes_nothing() {
    let cluster = Cluster::with_volume().await;
    cluster.terminate("first");
    cluster.reconcile().await.unwrap();
    cluster.release("first");
    let (backup, duplicate) = (cluster.backup(), cluster.duplicate());
    cluster.store().put(duplicate);
    cluster.assert_kept("the PV copy has the same volume").await;

    cluster.restore(&backup);
    cluster.assert_kept(OLDER).await;
}

#[tokio::test]
async fn a_pv_that_was_deleted_with_retain_does_not_come_back_to_delete() {
    let cluster = Cluster::with_volume().await;
    cluster.release("first");
    let backup = cluster.backup();
    cluster.set_policy("Retain");
    cluster.terminate(PV);
    cluster.reconcile().await.unwrap();
    assert!(cluster.pvs()[0].metadata.finalizers.as_ref().unwrap().is_empty());

    cluster.restore(&backup);
    cluster.assert_kept(OLDER).await;
}

#[tokio::test]
async fn a_claim_from_before_its_pv_gets_its_data_and_cannot_delete_it() {
    let cluster = Cluster::with_volume().await;
    cluster.set_policy("Retain");
    cluster.reconcile().await.unwrap();

    cluster.restore(&BTreeMap::new());
    cluster.store().put(claim("first", "1"));
    cluster.reconcile().await.unwrap();
    cluster.bind("first", "1");
    cluster.assert_kept(OLDER).await;
    cluster.release("first");
    cluster.assert_kept("never seen bound").await;
}

#[tokio::test]
async fn a_record_in_format_1_with_a_later_claim_is_safe_from_the_first() {
    let cluster = Cluster::with_volume().await;
    let change_claim = cluster
        .driver
        .change(&id(), |pool, id| {
            let mut volume = pool.get(id)?;
            volume.record.claim.as_mut().unwrap().uid = "2".into();
            Ok(volume.folder.save(&volume.record)?)
        })
        .await;
    change_claim.unwrap();
    cluster.release("first");
    cluster.assert_kept(OLDER).await;
}

#[tokio::test]
async fn a_pod_that_came_while_the_daemon_had_no_api_access_protects_the_volume() {
    for is_release_recorded in [false, true] {
        let cluster = Cluster::with_volume().await;
        if is_release_recorded {
            cluster.terminate("first");
            cluster.reconcile().await.unwrap();
        }
        cluster.release("first");
        let backup = cluster.backup();
        cluster.bind("second", "2");
        // The mark is on the disk at once, so a power cut after the mount does not lose it.
        cluster.set_pool_full(true);
        cluster.mount().await;
        cluster.set_pool_full(false);

        cluster.restore(&backup);
        cluster.assert_kept(OLDER).await;
        cluster.accept().await;
        cluster.assert_deleted().await;
    }
}

#[tokio::test]
async fn a_new_claim_that_cannot_be_recorded_protects_the_volume() {
    for is_revoked in [false, true] {
        let cluster = Cluster::with_volume().await;
        cluster.release("first");
        let backup = cluster.backup();
        cluster.bind("second", "2");
        cluster.store().is_revoked = is_revoked;
        cluster.set_pool_full(true);
        cluster.reconcile().await.unwrap_err();
        cluster.store().is_revoked = false;
        cluster.set_pool_full(false);
        let present = cluster.backup();

        cluster.restore(&backup);
        cluster.assert_kept(OLDER).await;

        // Once the new claim is recorded, its volume is deleted with it as usual.
        cluster.restore(&present);
        cluster.reconcile().await.unwrap();
        cluster.release("second");
        cluster.assert_deleted().await;
    }
}

#[tokio::test]
async fn retain_that_cannot_be_recorded_is_not_undone_by_a_restore() {
    let cluster = Cluster::with_volume().await;
    let backup = cluster.backup();
    cluster.set_policy("Retain");
    cluster.set_pool_full(true);
    cluster.reconcile().await.unwrap_err();
    cluster.set_pool_full(false);

    cluster.restore(&backup);
    cluster.assert_kept(OLDER).await;
    cluster.accept().await;
    cluster.reconcile().await.unwrap();
    cluster.release("first");
    cluster.assert_deleted().await;
}

#[tokio::test]
async fn a_pod_holds_nothing_up_once_the_daemon_has_seen_the_cluster_again() {
    for is_seen_at_once in [false, true] {
        let cluster = Cluster::with_volume().await;
        cluster.mount().await;
        if is_seen_at_once {
            cluster.release("first");
            cluster.start_watches(PV).await;
        } else {
            cluster.reconcile().await.unwrap();
            cluster.release("first");
        }
        cluster.assert_deleted().await;
    }
}

#[tokio::test]
async fn a_mount_for_a_claim_that_a_restore_has_brought_back_protects_the_volume() {
    let (cluster, after_the_slip) = Cluster::with_claim_brought_back().await;
    cluster.mount_through(PV).await;
    cluster.start_watches(PV).await;

    cluster.restore(&after_the_slip);
    cluster.assert_kept(OLDER).await;
}

#[tokio::test]
async fn a_claim_that_comes_back_while_the_pool_is_full_protects_the_volume() {
    let (cluster, after_the_slip) = Cluster::with_claim_brought_back().await;
    cluster.set_pool_full(true);
    cluster.reconcile().await.unwrap_err();
    cluster.set_pool_full(false);

    cluster.restore(&after_the_slip);
    cluster.assert_kept(OLDER).await;
}

#[tokio::test]
async fn a_mount_of_a_volume_that_was_undeleted_protects_it() {
    let (cluster, _) = Cluster::with_tracked_volume().await;
    let before_the_slip = cluster.backup();
    cluster.release("first");
    let after_the_slip = cluster.backup();
    cluster.assert_deleted().await;
    cluster.restore(&before_the_slip);
    let undelete =
        |pool: &_, id: &_| deleted::undelete(pool, &Pool::find_deleted(pool, id)?.unwrap());
    cluster.driver.change(&id(), undelete).await.unwrap();
    cluster.mount_through(PV).await;

    cluster.restore(&after_the_slip);
    cluster.assert_kept(OLDER).await;
}

#[tokio::test]
async fn a_new_claim_protects_the_volume_if_the_watches_start_during_its_mount() {
    let cluster = Cluster::with_volume().await;
    cluster.release("first");
    let backup = cluster.backup();
    cluster.bind("second", "2");
    let driver = cluster.driver.clone();
    let pv = unseen_use::read_pv(&driver, &cluster.credential, &target(PV)).await;
    driver.set_sees_cluster(true);
    let mark = move |pool: &_, id: &_| unseen_use::mark(&driver, pool, id, pv.as_ref());
    cluster.driver.change(&id(), mark).await.unwrap();

    cluster.restore(&backup);
    cluster.assert_kept(OLDER).await;
}

#[tokio::test]
async fn a_mount_for_the_recorded_claim_holds_nothing_up_even_if_the_watches_never_saw_it() {
    for is_terminating in [false, true] {
        let cluster = Cluster::with_volume().await;
        if is_terminating {
            cluster.terminate("first");
            cluster.reconcile().await.unwrap();
        }
        cluster.mount_through(PV).await;
        cluster.release("first");
        cluster.assert_deleted().await;
    }
}

#[tokio::test]
async fn a_mount_protects_the_volume_if_its_pv_has_a_change_that_the_watches_never_saw() {
    for change in ["claim", "policy", "second PV", "release"] {
        let cluster = Cluster::with_volume().await;
        let backup = cluster.backup();
        let mut pv = PV;
        match change {
            "claim" => cluster.bind("second", "2"),
            "policy" => cluster.set_policy("Retain"),
            "release" => cluster.release("first"),
            _ => {
                let mut second = cluster.duplicate();
                second["status"]["phase"] = "Bound".into();
                cluster.store().put(second);
                pv = "copy";
            }
        }
        cluster.mount_through(pv).await;
        // A PV that is only released has nothing that the record lacks, so its mark would be taken back.
        if change != "release" {
            cluster.start_watches(pv).await;
        }

        cluster.restore(&backup);
        cluster.release("first");
        cluster.assert_kept(OLDER).await;
    }
}

#[tokio::test]
async fn a_restore_that_changes_nothing_of_weight_holds_nothing_up() {
    let cluster = Cluster::with_volume().await;
    let backup = cluster.backup();
    for policy in ["Retain", "Delete"] {
        cluster.set_policy(policy);
        cluster.reconcile().await.unwrap();
    }
    cluster.restore(&backup);
    cluster.reconcile().await.unwrap();
    assert_eq!(cluster.problems().await, "");
    cluster.release("first");
    cluster.assert_deleted().await;
}

#[tokio::test]
async fn what_happened_while_the_daemon_was_down_counts_as_newer() {
    let cluster = Cluster::with_volume().await;
    cluster.set_policy("Retain");
    cluster.reconcile().await.unwrap();
    cluster.release("first");
    cluster.bind("second", "2");
    cluster.set_policy("Delete");
    cluster.release("second");
    cluster.assert_deleted().await;
}
