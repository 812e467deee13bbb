//! The mounts and unmounts that the kubelet asks for in vain, kept in a file for `status`.
//!
//! The file is not in the pool, since a pool that is missing or full is one of the causes.

use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use common::disk::durable::{self, missing_is_fine};
use common::disk::stored::Format;
use common::text;
use common::time::{self, Boot};
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::pool::{Location, VolumeId};

const FORMAT: Format = Format { version: 1, size_limit: 4 << 20 };
/// The kubelet retries at least every 122 s. If it has stopped, it no longer wants the volume.
const FORGET_AFTER: Duration = Duration::from_secs(5 * 60);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Call {
    Mount,
    Unmount,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Failure {
    pub volume: String,
    call: Call,
    target: PathBuf,
    pub error: String,
    uptime_seconds: u64,
}

#[derive(Default, Serialize, Deserialize)]
struct Stored {
    boot: String,
    failures: Vec<Failure>,
}

#[derive(Debug)]
pub struct Failures {
    file: PathBuf,
    pods: PathBuf,
    writing: Mutex<()>,
}

impl Failure {
    /// The UID of the pod, from the two kinds of target that the kubelet uses.
    fn pod(&self) -> Option<&str> {
        match self.target.iter().map(|part| part.to_str()).collect::<Option<Vec<_>>>()?[..] {
            [.., "pods", pod, "volumes", _, _, "mount"]
            | [.., "volumeDevices", "publish", _, pod] => Some(pod),
            _ => None,
        }
    }

    pub fn describe(&self) -> String {
        let effect = match self.call {
            Call::Mount => "cannot be mounted, so its pod does not start",
            Call::Unmount => "cannot be unmounted, so its pod stays Terminating",
        };
        format!("it {effect}: {}", self.error)
    }
}

impl Failures {
    pub fn of(location: &Location) -> Self {
        Self {
            file: location.known_pools.with_file_name("failures.json"),
            pods: location.kubelet_root.join("pods"),
            writing: Mutex::default(),
        }
    }

    /// The failures that a pod still waits on.
    pub fn current(&self) -> Vec<Failure> {
        self.current_at(time::uptime().unwrap_or_default())
    }

    /// Notes how a call ended, and logs a failure that is new.
    pub fn note(&self, call: Call, volume: &VolumeId, target: &str, result: &Result<()>) {
        let _writing = self.writing.lock().unwrap_or_else(PoisonError::into_inner);
        let (same, mut failures): (Vec<_>, Vec<_>) = (self.current().into_iter())
            .partition(|old| old.volume == volume.as_str() && old.target == Path::new(target));
        if let Err(error) = result {
            let failure = Failure {
                volume: volume.to_string(),
                call,
                target: target.into(),
                error: error.to_string(),
                uptime_seconds: time::uptime().unwrap_or_default().as_secs(),
            };
            if !same.iter().any(|old| old.error == failure.error) {
                tracing::warn!("{volume}: {}", text::printable(&failure.describe()));
            }
            failures.push(failure);
        } else if same.is_empty() {
            return;
        }
        if let Err(error) = self.save(failures) {
            tracing::warn!("`csi-plugin status` will not show how this call ended: {error}");
        }
    }

    fn current_at(&self, uptime: Duration) -> Vec<Failure> {
        // A file that is lost or torn is filled again by the kubelet's next tries.
        let Stored { boot, mut failures } = FORMAT.read(&self.file).unwrap_or_default();
        let is_this_boot = !failures.is_empty() && Boot::now().is_ok_and(|now| now.id == boot);
        failures.retain(|failure| {
            is_this_boot
                && uptime.as_secs().saturating_sub(failure.uptime_seconds) < FORGET_AFTER.as_secs()
                && failure.pod().is_none_or(|pod| self.pods.join(pod).exists())
        });
        failures
    }

    fn save(&self, failures: Vec<Failure>) -> anyhow::Result<()> {
        if failures.is_empty() {
            return Ok(missing_is_fine(fs_err::remove_file(&self.file)).map(drop)?);
        }
        durable::create_folder(durable::parent(&self.file), 0o750)?;
        Ok(FORMAT.write(&self.file, &Stored { boot: Boot::now()?.id, failures })?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::Error;
    use crate::pool::tests::scratch;

    #[test]
    fn a_failure_lasts_until_the_call_succeeds_its_pod_goes_or_the_kubelet_stops_asking() {
        let (_folder, location) = scratch();
        let (failures, id) = (Failures::of(&location), VolumeId::for_name("v"));
        let pod = location.kubelet_root.join("pods/1");
        for target in
            ["/k/pods/1/volumes/kubernetes.io~csi/v/mount", "/k/volumeDevices/publish/v/1"]
        {
            std::fs::create_dir_all(&pod).unwrap();
            let fail =
                || failures.note(Call::Mount, &id, target, &Err(Error::Blocked("no".into())));
            fail();
            fail();
            failures.note(Call::Mount, &id, "/another/target", &Ok(()));
            assert_eq!(failures.current().len(), 1);
            assert_eq!(failures.current_at(time::uptime().unwrap() + FORGET_AFTER), []);
            failures.note(Call::Mount, &id, target, &Ok(()));
            assert_eq!(failures.current(), []);
            fail();
            std::fs::remove_dir(&pod).unwrap();
            assert_eq!(failures.current(), []);
            std::fs::remove_file(&failures.file).unwrap();
        }
    }

    #[test]
    fn format_1_is_read_in_its_own_boot_alone() {
        let (_folder, location) = scratch();
        let failures = Failures::of(&location);
        std::fs::create_dir_all(location.kubelet_root.join("pods/1")).unwrap();
        let fixture = include_str!("../fixtures/failures-v1.json");
        for (boot, count) in [(Boot::now().unwrap().id, 1), ("another".into(), 0)] {
            std::fs::write(&failures.file, fixture.replace("BOOT", &boot)).unwrap();
            assert_eq!(failures.current_at(Duration::from_secs(60)).len(), count);
        }
    }
}
