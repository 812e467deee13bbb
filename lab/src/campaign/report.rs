//! Shows the crash test's results as a line for each round, a Markdown table and a plot.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;
use clap::ValueEnum;
use plotters::prelude::*;

use super::checks::Check;
use super::node::Outcome;
use super::plan::{Fault, Group};
use super::record::Record;
use crate::spread;

pub fn line(Record { round, fault, outcome, .. }: &Record) -> String {
    let verdict = match (outcome.ready_after, outcome.clean_after) {
        (Some(ready), Some(clean)) if outcome.findings.0.is_empty() => {
            format!("Ready after {ready} s, clean after {clean} s")
        }
        (Some(ready), None) if outcome.findings.0.is_empty() => format!("Ready after {ready} s"),
        _ => format!("FAILED {:?}; status says {:?}", outcome.findings.0, outcome.causes),
    };
    let undone = outcome.undone.map(|it| format!("; {it} pieces undone")).unwrap_or_default();
    let excused = Some(&outcome.excused.0).filter(|it| !it.is_empty());
    let excused = excused.map(|it| format!("; excused: {it:?}")).unwrap_or_default();
    format!("round {round}, {fault:?}: {verdict}{undone}{excused}")
}

/// A Markdown table with a row for each fault, and the totals. Either node may have no rounds.
pub fn summary(relight: &[Record], stock: &[Record]) -> String {
    let mut text = String::from(
        "| Fault | Relight: all pods Ready | Passed | Ready after, s | Stock: all pods Ready | Passed | Ready after, s |\n\
         |---|---|---|---|---|---|---|\n",
    );
    let mut add_row = |title: &str, counts: &dyn Fn(&Record) -> bool| {
        let row =
            [relight, stock].map(|records| cells(records.iter().filter(|record| counts(record))));
        if row.iter().any(Option::is_some) {
            let [relight, stock] = row.map(|cells| cells.unwrap_or("| |".into()));
            text += &format!("| {title} | {relight} | {stock} |\n");
        }
    };
    for fault in Fault::value_variants() {
        add_row(&format!("{fault:?}"), &|record| record.fault == *fault);
    }
    for (title, group) in [
        ("only a real cut", Group::RealCut),
        ("a cut and added damage", Group::AddedDamage),
        ("a kill", Group::Kill),
    ] {
        add_row(title, &|record| record.fault.group() == group);
    }
    add_row("all", &|_| true);
    // Only this row compares the two nodes on the same rounds.
    add_row("those that both played", &|record| both_played(relight, stock, record));
    for (node, records) in [("Relight", relight), ("Stock", stock)] {
        if !records.is_empty() {
            text += &format!("\n{node}: {}", totals(records));
        }
    }
    text
}

fn both_played(relight: &[Record], stock: &[Record], record: &Record) -> bool {
    [relight, stock].iter().all(|all| all.iter().any(|other| other.round == record.round))
}

fn cells<'a>(records: impl Iterator<Item = &'a Record> + Clone) -> Option<String> {
    let rounds = records.clone().count();
    let ready = records.clone().filter_map(|record| record.outcome.ready_after);
    let passed = records.filter(|record| record.has_passed()).count();
    (rounds > 0).then(|| {
        format!(
            "{} of {rounds} | {passed} of {rounds} | {}",
            ready.clone().count(),
            spread::of(ready)
        )
    })
}

fn totals(records: &[Record]) -> String {
    let outcomes = || records.iter().map(|record| &record.outcome);
    let losses = |what: &str, of: fn(&Outcome) -> (u64, Option<u64>)| {
        let acknowledged = |were_read: bool| {
            let rounds = outcomes().map(of).filter(|(_, lost)| lost.is_some() == were_read);
            rounds.map(|(count, _)| count).sum::<u64>()
        };
        let lost: u64 = outcomes().filter_map(|outcome| of(outcome).1).sum();
        format!(
            "  {lost} of {} {what} were lost; {} more could not be read back.",
            acknowledged(true),
            acknowledged(false)
        )
    };
    let builds: BTreeSet<_> = records.iter().filter_map(|record| record.build.as_ref()).collect();
    [
        format!(
            "{} cuts. {} faults came without the moment that they waited for. Builds: {builds:?}",
            outcomes().map(|outcome| outcome.cuts).sum::<usize>(),
            outcomes().filter(|outcome| outcome.missed_its_moment).count(),
        ),
        format!(
            "  {} rounds ended with a pod down while `relight status` named no cause.\n  The disk undid writes in {} rounds, of which {} needed fsck.repair=yes.",
            outcomes().filter(|outcome| outcome.findings.has(Check::Status)).count(),
            outcomes().filter(|outcome| outcome.undone > Some(0)).count(),
            outcomes().filter(|outcome| outcome.needed_fsck).count(),
        ),
        losses("fsynced writes", |outcome| (outcome.writes, outcome.lost_writes)),
        losses("committed rows", |outcome| (outcome.rows, outcome.lost_rows)),
        losses("objects written to etcd", |outcome| {
            (outcome.etcd_writes, outcome.lost_etcd_writes)
        }),
    ]
    .join("\n")
}

/// Draws, for the rounds that both nodes have played, the share that had recovered by each second.
pub fn plot(relight: &[Record], stock: &[Record], file: &Path) -> Result<()> {
    let times = |records: &[Record]| -> Vec<_> {
        let shared = records.iter().filter(|record| both_played(relight, stock, record));
        shared.map(|record| record.outcome.ready_after).collect()
    };
    let curves = [
        ("with Relight", times(relight), RGBColor(0, 90, 181)),
        ("stock", times(stock), RGBColor(220, 50, 32)),
    ];
    let slowest = curves.iter().flat_map(|it| &it.1).flatten().copied().fold(1.0, f64::max);
    let end = slowest * 1.2;

    let canvas = SVGBackend::new(file, (700, 360)).into_drawing_area();
    canvas.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&canvas)
        .caption("Every pod is Ready", ("sans-serif", 20))
        .margin(14)
        .x_label_area_size(40)
        .y_label_area_size(50)
        .build_cartesian_2d(0.0..end, 0.0..101.0)?;
    let whole = |number: &f64| format!("{number:.0}");
    chart
        .configure_mesh()
        .max_light_lines(0)
        .label_style(("sans-serif", 15))
        .x_label_formatter(&whole)
        .y_label_formatter(&whole)
        .x_desc("seconds after the fault")
        .y_desc("% of rounds")
        .draw()?;
    for (label, times, colour) in curves {
        let style = colour.stroke_width(2);
        chart
            .draw_series(LineSeries::new(steps(&times, end), style))?
            .label(label)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    let mut legend = chart.configure_series_labels();
    legend.position(SeriesLabelPosition::LowerRight).label_font(("sans-serif", 15));
    legend.background_style(WHITE).draw()?;
    Ok(canvas.present()?)
}

/// The points of a step curve: the percentage of `times` that have passed, up to `end`.
fn steps(times: &[Option<f64>], end: f64) -> Vec<(f64, f64)> {
    let mut sorted: Vec<_> = times.iter().flatten().copied().collect();
    sorted.sort_by(f64::total_cmp);
    let (rise, mut share, mut corners) = (100.0 / times.len() as f64, 0.0, vec![(0.0, 0.0)]);
    for time in sorted {
        corners.extend([(time, share), (time, share + rise)]);
        share += rise;
    }
    corners.push((end, share));
    corners
}
