//! Prometheus metrics. Without `--metrics-address` nothing is kept, and these calls do nothing.

mod server;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::atomic::Ordering;
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use clap::{Arg, ArgMatches};
use prometheus::core::Collector;
use prometheus::{
    HistogramOpts, HistogramVec, IntCounterVec, IntGauge, Opts, Registry, TextEncoder,
};

use crate::logging;

const FLAG: &str = "metrics-address";
const BUCKETS: [f64; 9] = [0.001, 0.005, 0.025, 0.1, 0.5, 1.0, 5.0, 15.0, 60.0];

static METRICS: OnceLock<Metrics> = OnceLock::new();

struct Metrics {
    registry: Registry,
    actions: IntCounterVec,
    served: HistogramVec,
    asked: HistogramVec,
    gauges: Mutex<BTreeMap<&'static str, IntGauge>>,
}

pub(crate) fn flag() -> Arg {
    let parse = |text: &str| {
        let full = if text.starts_with(':') {
            format!("0.0.0.0{text}")
        } else {
            text.replace("localhost:", "127.0.0.1:")
        };
        full.parse::<SocketAddr>()
            .map_err(|_| "give IP:PORT, such as 127.0.0.1:9811, or :PORT for every IPv4 address")
    };
    Arg::new(FLAG)
        .long(FLAG)
        .value_name("IP:PORT")
        .value_parser(parse)
        .help("Serve Prometheus metrics at /metrics on this address [default: off]")
}

/// Where to serve. A single pass or a dry run leaves the address to the unit.
pub(crate) fn address(run: &ArgMatches) -> Option<SocketAddr> {
    let is_set = |flag| matches!(run.try_get_one(flag), Ok(Some(true)));
    run.get_one(FLAG).copied().filter(|_| !is_set("once") && !is_set("dry_run"))
}

/// Begins to keep metrics, and returns the work of serving them.
pub(crate) fn enable(daemon: &str, address: SocketAddr) -> impl Future<Output = ()> + use<> {
    match Metrics::new(daemon) {
        Ok(metrics) => _ = METRICS.set(metrics),
        Err(error) => tracing::warn!("cannot keep metrics: {error}"),
    }
    set(LAST_SUCCESS.0, LAST_SUCCESS.1, 0);
    server::serve(address)
}

const LAST_SUCCESS: (&str, &str) =
    ("last_success_timestamp_seconds", "When a pass last looked at everything, or 0 if none has.");

pub fn is_enabled() -> bool {
    METRICS.get().is_some()
}

pub fn pass_succeeded() {
    let now = SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    set(LAST_SUCCESS.0, LAST_SUCCESS.1, now.as_secs());
}

/// Sets the gauge `relight_NAME`.
pub fn set(name: &'static str, help: &str, value: u64) {
    let Some(metrics) = METRICS.get() else { return };
    let mut gauges = metrics.gauges.lock().unwrap_or_else(PoisonError::into_inner);
    if !gauges.contains_key(name) {
        let made = IntGauge::new(name, help).and_then(|gauge| add(&metrics.registry, gauge));
        gauges.extend(made.map(|gauge| (name, gauge)));
    }
    if let Some(gauge) = gauges.get(name) {
        gauge.set(value.try_into().unwrap_or(i64::MAX));
    }
}

pub(crate) fn count_action(action: &str, reason: &str) {
    if let Some(metrics) = METRICS.get() {
        metrics.actions.with_label_values(&[action, reason]).inc();
    }
}

pub(crate) fn served(method: &str, time: Duration) {
    if let Some(metrics) = METRICS.get() {
        metrics.served.with_label_values(&[method]).observe(time.as_secs_f64());
    }
}

/// Times a call that we make.
pub async fn asked<T>(peer: &str, call: impl Future<Output = T>) -> T {
    let started = Instant::now();
    let answer = call.await;
    if let Some(metrics) = METRICS.get() {
        metrics.asked.with_label_values(&[peer]).observe(started.elapsed().as_secs_f64());
    }
    answer
}

fn render() -> Option<String> {
    let problems = logging::PROBLEMS.load(Ordering::Relaxed) as u64;
    set("problems", "Problems that last, each of which the log has named once.", problems);
    TextEncoder::new().encode_to_string(&METRICS.get()?.registry.gather()).ok()
}

impl Metrics {
    fn new(daemon: &str) -> prometheus::Result<Self> {
        let labels = [("daemon".to_owned(), daemon.to_owned())];
        let registry = Registry::new_custom(Some("relight".into()), Some(labels.into()))?;
        let histogram = |name: &str, help: &str, label| {
            add(
                &registry,
                HistogramVec::new(
                    HistogramOpts::new(name, help).buckets(BUCKETS.into()),
                    &[label],
                )?,
            )
        };
        let build =
            Opts::new("build_info", "Always 1.").const_label("version", env!("CARGO_PKG_VERSION"));
        add(&registry, IntGauge::with_opts(build)?)?.set(1);
        let actions = Opts::new("actions_total", "Changes that the daemon has made.");
        Ok(Self {
            actions: add(&registry, IntCounterVec::new(actions, &["action", "reason"])?)?,
            served: histogram(
                "served_call_duration_seconds",
                "How long it took to answer a gRPC call.",
                "method",
            )?,
            asked: histogram(
                "request_duration_seconds",
                "How long another took to answer it.",
                "peer",
            )?,
            gauges: Mutex::default(),
            registry,
        })
    }
}

fn add<M: Collector + Clone + 'static>(registry: &Registry, metric: M) -> prometheus::Result<M> {
    registry.register(Box::new(metric.clone())).map(|()| metric)
}
