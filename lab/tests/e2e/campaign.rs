//! Short runs of `make crash-test`.

use std::time::Duration;

use anyhow::{Result, ensure};
use relight_lab::campaign::record::{self, Record};
use relight_lab::campaign::{Campaign, Disk, Fault, checksum_of_build, report};
use relight_lab::{Lab, NodeKind};

crate::runner::tests! {
    Alone: the_node_comes_back_from_each_kind_of_fault_and_a_campaign_resumes;
    LastOnMachine: the_machine_keeps_what_etcd_acknowledged_under_load;
}

fn new_campaign(kind: NodeKind, rounds: u64, only: Option<Fault>) -> Result<Campaign> {
    let folder =
        Lab::stage()?.with_file_name("lab-failures").join(format!("campaign-{}", kind.name()));
    common::disk::durable::missing_is_fine(fs_err::remove_dir_all(&folder))?;
    let (patience, rest) = (Duration::from_secs(720), Duration::ZERO);
    Ok(Campaign {
        kind,
        disk: Disk::Honest,
        seed: 1,
        rounds: 1..=rounds,
        has_relight: true,
        only,
        skip: None,
        patience,
        rest,
        folder,
    })
}

fn check_passed(records: &[Record]) -> Result<()> {
    let failed: Vec<_> = records.iter().filter(|it| !it.has_passed()).map(report::line).collect();
    ensure!(failed.is_empty(), "{}", failed.join("\n"));
    let idle = records.iter().find(|it| it.outcome.writes == 0 || it.outcome.rows == 0);
    ensure!(idle.is_none(), "nothing was written in {idle:?}");
    Ok(())
}

fn the_node_comes_back_from_each_kind_of_fault_and_a_campaign_resumes() -> Result<()> {
    // An earlier run has played the fifteenth round, so this one plays the other fourteen.
    let campaign = new_campaign(NodeKind::Namespace, 15, None)?;
    let build = Some(checksum_of_build()?);
    let earlier = Record { round: 15, fault: Fault::TwoCuts, build, outcome: Default::default() };
    fs_err::create_dir_all(&campaign.folder)?;
    record::write(&campaign.folder.join(record::FILE), &[earlier])?;
    let records = campaign.run()?;
    ensure!(records.iter().map(|it| it.round).eq([15].into_iter().chain(1..=14)), "{records:?}");
    check_passed(&records[1..])?;

    let again = campaign.run()?;
    ensure!(format!("{again:?}") == format!("{records:?}"), "it did not resume: {again:?}");
    Ok(())
}

fn the_machine_keeps_what_etcd_acknowledged_under_load(lab: &Lab) -> Result<()> {
    let records = new_campaign(NodeKind::Machine, 16, Some(Fault::CutAtEtcdWrite))?.run_on(lab)?;
    ensure!(records.len() == 1 && records[0].outcome.etcd_writes > 0, "{records:?}");
    check_passed(&records)
}
