//! Decides which snapshots are kept.

use std::collections::HashSet;

use super::Snapshot;

const DAY: i64 = 24 * 60 * 60;

/// Those of `all`, which is newest first, that are no longer needed. Eight stay at most.
///
/// They are the newest two, the first of each of the last two days and of the last two weeks that have any,
/// and the last of each of the two clusters that were on this node before.
///
/// The days and weeks count all snapshots under the present CA, because data that a disk has set back by a few
/// seconds gets a new identity too.
pub fn surplus(all: &[Snapshot]) -> Vec<&Snapshot> {
    let Some(Snapshot { record: newest, .. }) = all.first() else { return Vec::new() };
    let ours = all.iter().filter(|it| it.record.identity.cluster == newest.identity.cluster);
    let usable: Vec<_> = all.iter().filter(|it| it.record.authority == newest.authority).collect();
    let first_of_each = |period: i64| {
        let groups = usable
            .chunk_by(move |one, other| one.record.taken / period == other.record.taken / period);
        groups.filter_map(|group| group.last().copied()).take(2)
    };
    let kept = ours.take(2).chain(first_of_each(DAY)).chain(first_of_each(7 * DAY));
    let kept: Vec<_> = kept.chain(last_of_each_cluster(all).take(3)).map(|it| it.id).collect();
    all.iter().filter(|it| !kept.contains(&it.id)).collect()
}

/// Those of `all` that may go to make room for a new snapshot.
pub fn spare(all: &[Snapshot]) -> Vec<&Snapshot> {
    all.iter().filter(|it| !last_of_each_cluster(all).any(|last| last.id == it.id)).collect()
}

fn last_of_each_cluster(all: &[Snapshot]) -> impl Iterator<Item = &Snapshot> {
    let mut seen = HashSet::new();
    all.iter().filter(move |it| seen.insert(it.record.identity.cluster))
}

#[cfg(test)]
mod tests {
    use uuid::Uuid;

    use super::*;
    use crate::cluster::Identity;
    use crate::snapshots::Record;

    /// Clusters 1 to 9 have one CA, and 10 has another.
    fn add(all: &mut Vec<Snapshot>, id: u64, hour: i64, cluster: u128) {
        let record = Record {
            taken: hour * 3600,
            authority: (cluster / 10).to_string(),
            identity: Identity { cluster: Uuid::from_u128(cluster), ..Identity::default() },
            ..Record::default()
        };
        all.insert(0, Snapshot { id, record, ..Snapshot::default() });
        let gone: Vec<_> = surplus(all).iter().map(|it| it.id).collect();
        all.retain(|it| !gone.contains(&it.id));
    }

    #[test]
    fn hourly_snapshots_leave_several_ages_even_when_the_identity_changes() {
        let mut all = Vec::new();
        (0..=420).for_each(|hour| add(&mut all, hour, hour.cast_signed(), 1));
        let ids = |all: &[Snapshot]| all.iter().map(|it| it.id).collect::<Vec<_>>();
        assert_eq!(ids(&all), [420, 419, 17 * 24, 16 * 24, 14 * 24, 7 * 24]);

        (421..=423).for_each(|hour| add(&mut all, hour, hour.cast_signed(), 2));
        assert_eq!(ids(&all), [423, 422, 420, 17 * 24, 16 * 24, 14 * 24, 7 * 24]);

        // Its clock is far behind.
        (424..=428).for_each(|id| add(&mut all, id, 0, 3));
        assert_eq!(ids(&all), [428, 427, 424, 423, 420, 17 * 24, 14 * 24]);
        let spare: Vec<_> = spare(&all).iter().map(|it| it.id).collect();
        assert_eq!(spare, [427, 424, 17 * 24, 14 * 24]);

        add(&mut all, 429, 429, 10);
        assert_eq!(ids(&all), [429, 428, 423]);
    }
}
