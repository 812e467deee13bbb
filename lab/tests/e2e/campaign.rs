//! A short run of `make crash-test`.

use std::time::Duration;

use anyhow::{Result, ensure};
use relight_lab::Lab;
use relight_lab::campaign::{Campaign, report};

crate::runner::tests! {
    Alone: the_node_comes_back_from_each_kind_of_fault_and_a_campaign_resumes;
}

fn the_node_comes_back_from_each_kind_of_fault_and_a_campaign_resumes() -> Result<()> {
    let folder = Lab::stage()?.with_file_name("lab-failures").join("campaign");
    common::durable::missing_is_fine(fs_err::remove_dir_all(&folder))?;
    let patience = Duration::from_secs(720);
    let mut campaign = Campaign {
        seed: 1,
        rounds: 2,
        has_relight: true,
        only: None,
        patience,
        rest: Duration::ZERO,
        folder,
    };
    campaign.run()?;
    campaign.rounds = 9;
    let records = campaign.run()?;
    ensure!(records.iter().map(|record| record.round).eq(1..=9), "{records:?}");
    ensure!(records.iter().all(|record| record.has_passed()), "{}", report::summary(&records));
    ensure!(records.iter().all(|record| record.outcome.writes > 0));
    Ok(())
}
