//! Formats a benchmark's samples as their median and range.

/// Returns "median (least to most)".
pub fn of(samples: impl IntoIterator<Item = f64>) -> String {
    let mut samples: Vec<_> = samples.into_iter().collect();
    samples.sort_by(f64::total_cmp);
    match (samples.first(), samples.get(samples.len() / 2), samples.last()) {
        (Some(least), Some(median), Some(most)) => format!("{median:.2} ({least:.2} to {most:.2})"),
        _ => "no samples".into(),
    }
}
