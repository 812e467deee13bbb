//! `status`: lists each layer with what is known of it. It unpacks nothing, and so checks nothing.

use std::path::PathBuf;

use anyhow::Context as _;
use common::program::Context;
use common::report::{Outcome, Output, Report, Row};
use common::text;
use common::time::Boot;
use serde::Serialize;

use crate::cli::Settings;
use crate::containerd::Containerd;
use crate::databases;
use crate::layers::catalog::{self, Snapshots};
use crate::layers::problems::unreadable_images;
use crate::layers::record::{Record, State};
use crate::names::duplicate;

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
struct Item {
    /// Its chain ID.
    layer: String,
    state: State,
    images: Vec<String>,
    /// Where its damaged files went, if it was mended.
    set_aside: Option<PathBuf>,
}

impl Row for Item {
    const HEADER: &[&str] = &["LAYER", "STATE", "IMAGES", "SET-ASIDE"];

    fn cells(&self) -> Vec<String> {
        let layer = self.layer.trim_start_matches("sha256:").chars().take(12).collect();
        let set_aside = self.set_aside.clone().unwrap_or_default().display().to_string();
        let cells =
            [layer, self.state.to_string(), text::shorten(&self.images.join(","), 80), set_aside];
        cells.map(|cell| if cell.is_empty() { "-".into() } else { cell }).into()
    }
}

pub async fn print(
    context: &Context,
    settings: &Settings,
    output: Output,
) -> anyhow::Result<Outcome> {
    let report = match Containerd::connect(&settings.runtime.candidates()).await {
        Ok(containerd) => report(&containerd).await?,
        Err(problem) => Report {
            summary: "No layer can be looked at.".into(),
            items: Vec::new(),
            problems: databases::diagnose()
                .or_else(duplicate::diagnose)
                .into_iter()
                .chain([problem])
                .collect(),
        },
    };
    context.print_status(report, output)
}

async fn report(containerd: &Containerd) -> anyhow::Result<Report<Item>> {
    let mut record =
        Record::read().with_context(|| format!("cannot read {}", Record::path().display()))?;
    record.update(&Boot::now()?.id, Snapshots::list(containerd).await?.layers());
    let (blobs, images) = (containerd.paths.blobs(), containerd.images().await?);
    let origins = catalog::origins(&blobs, &images);
    let mut problems: Vec<_> = record.problems().collect();
    if record.has_unchecked_suspect() {
        problems.extend(unreadable_images(&blobs, &images));
    }
    problems.extend(databases::problems(&containerd.paths));
    let mut layers: Vec<_> = record.layers.iter().collect();
    // The list can be long, so what matters comes last, next to the summary.
    layers.sort_by_key(|(_, entry)| {
        (entry.state == State::Damaged, entry.state == State::Suspect, entry.set_aside.is_some())
    });
    let items = layers.into_iter().map(|(name, entry)| Item {
        layer: name.clone(),
        state: entry.state,
        images: origins.get(name).iter().flat_map(|it| it.names()).map(String::from).collect(),
        set_aside: entry.set_aside.clone(),
    });
    Ok(Report { summary: format!("{}.", record.summary()), items: items.collect(), problems })
}
