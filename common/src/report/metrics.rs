//! A daemon's Prometheus metrics. They exist only if it was given `--metrics-address`.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Mutex, PoisonError};

pub use prometheus::HistogramTimer as Timer;
use prometheus::core::Collector;
use prometheus::{
    HistogramOpts, HistogramVec, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry, TextEncoder,
};

use crate::problem::Problem;

const BUCKETS: [f64; 9] = [0.001, 0.005, 0.025, 0.1, 0.5, 1.0, 5.0, 15.0, 60.0];

#[derive(Debug)]
pub struct Metrics {
    registry: Registry,
    pub actions: IntCounterVec,
    pub repairs: IntCounterVec,
    pub served_calls: HistogramVec,
    pub requests: HistogramVec,
    pub last_success: IntGauge,
    problems: IntGauge,
    problems_by_code: IntGaugeVec,
    /// Those that only one daemon has, each made when it is first set.
    gauges: Mutex<BTreeMap<&'static str, IntGauge>>,
}

#[derive(Clone, Copy, Debug, clap::Args)]
pub struct MetricsAddress {
    /// Serve Prometheus metrics at /metrics on this address [default: off]
    #[arg(long, value_name = "IP:PORT", value_parser = address)]
    pub metrics_address: Option<SocketAddr>,
}

fn address(text: &str) -> Result<SocketAddr, &'static str> {
    let host = if text.starts_with(':') { "0.0.0.0" } else { "" };
    let full = format!("{host}{}", text.replace("localhost:", "127.0.0.1:"));
    full.parse().or(Err("give IP:PORT, such as 127.0.0.1:9811, or :PORT for every IPv4 address"))
}

impl Metrics {
    pub fn new(daemon: &str) -> prometheus::Result<Self> {
        let labels = [("daemon".to_owned(), daemon.to_owned())];
        let registry = Registry::new_custom(Some("relight".into()), Some(labels.into()))?;
        let gauge = |name: &str, help: &str| register(&registry, IntGauge::new(name, help)?);
        let counter = |name: &str, help: &str, labels: &[&str]| {
            register(&registry, IntCounterVec::new(Opts::new(name, help), labels)?)
        };
        let histogram = |name: &str, help: &str, label| {
            let options = HistogramOpts::new(name, help).buckets(BUCKETS.into());
            register(&registry, HistogramVec::new(options, &[label])?)
        };
        let build =
            Opts::new("build_info", "Always 1.").const_label("version", env!("CARGO_PKG_VERSION"));
        register(&registry, IntGauge::with_opts(build)?)?.set(1);
        let by_code = Opts::new("open_problems", "Open problems, by code and severity.");
        Ok(Self {
            actions: counter(
                "actions_total",
                "Changes that the daemon has made.",
                &["action", "reason"],
            )?,
            repairs: counter("repairs_total", "Repairs that the daemon has made.", &["code"])?,
            served_calls: histogram(
                "served_call_duration_seconds",
                "How long the daemon took to answer a gRPC call.",
                "method",
            )?,
            requests: histogram(
                "request_duration_seconds",
                "How long a peer took to answer the daemon's request.",
                "peer",
            )?,
            last_success: gauge(
                "last_success_timestamp_seconds",
                "When a pass last looked at everything, or 0 if none has.",
            )?,
            problems: gauge("problems", "Open problems, each of which has been logged once.")?,
            problems_by_code: register(
                &registry,
                IntGaugeVec::new(by_code, &["code", "severity"])?,
            )?,
            gauges: Mutex::default(),
            registry,
        })
    }

    pub fn set_gauge(&self, name: &'static str, help: &str, value: u64) {
        let mut gauges = self.gauges.lock().unwrap_or_else(PoisonError::into_inner);
        if !gauges.contains_key(name) {
            let made = IntGauge::new(name, help).and_then(|gauge| register(&self.registry, gauge));
            gauges.extend(made.map(|gauge| (name, gauge)));
        }
        if let Some(gauge) = gauges.get(name) {
            gauge.set(value.try_into().unwrap_or(i64::MAX));
        }
    }

    /// The page at `/metrics`, for a daemon that has these `problems` now.
    pub fn render(&self, problems: &[Problem]) -> prometheus::Result<String> {
        self.problems.set(problems.len().try_into().unwrap_or(i64::MAX));
        self.problems_by_code.reset();
        for problem in problems {
            let severity = if problem.needs_attention() { "error" } else { "warning" };
            self.problems_by_code.with_label_values(&[&problem.code, severity]).inc();
        }
        TextEncoder::new().encode_to_string(&self.registry.gather())
    }
}

fn register<M: Collector + Clone + 'static>(
    registry: &Registry,
    metric: M,
) -> prometheus::Result<M> {
    registry.register(Box::new(metric.clone())).map(|()| metric)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::problem::CommonCode;

    #[test]
    fn a_problem_has_a_series_only_while_it_is_open() {
        let metrics = Metrics::new("demo").unwrap();
        let problem = Problem::error(CommonCode::DryRun, "a", "", "");
        let page = metrics.render(&[problem.clone(), problem]).unwrap();
        let series = r#"relight_open_problems{code="DryRun",severity="error",daemon="demo"} 2"#;
        assert!(page.contains(series), "{page}");
        assert!(!metrics.render(&[]).unwrap().contains("DryRun"));
    }
}
