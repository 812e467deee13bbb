//! Restarts the pods that still have a mended layer's old files.

use common::problem::Problem;
use futures::future::join_all;

use super::Layers;
use crate::code::Code;
use crate::pods::{Cri, Pod};

impl Layers<'_> {
    /// Returns why any was not restarted.
    pub(super) async fn restart_pods(&mut self, cri: &Cri) -> anyhow::Result<Vec<Problem>> {
        if self.record.stale_containers.is_empty() {
            return Ok(Vec::new());
        }
        let pods = cri.pods_with(&self.record.stale_containers).await?;
        let results = join_all(pods.iter().map(|pod| self.restart(cri, pod))).await;
        let problems: Vec<_> = results.into_iter().filter_map(Result::err).collect();
        if problems.is_empty() {
            self.record.stale_containers.clear();
            self.save();
        }
        Ok(problems)
    }

    async fn restart(&self, cri: &Cri, pod: &Pod) -> Result<(), Problem> {
        let result = match self.context.obstacle(self.dry_run) {
            Some(why) => Err(why.into()),
            None => cri.restart(pod).await.map_err(|error| error.to_string()),
        };
        let name = &pod.name;
        result.map_err(|why| {
            let message = format!("The pod {name} still runs on a damaged layer's old files, and was not restarted ({why}).");
            Problem::error(Code::PodOnDamagedLayer, name, message, "Fix that cause, or delete the pod.")
        })?;
        let message = format!(
            "Restarted the pod {name}, which had started on a damaged layer. If its restartPolicy is Never, it has ended instead."
        );
        let repair = Problem::repaired(Code::PodOnDamagedLayer, name, message);
        self.context.reporter.repaired("restart", "damaged-layer", repair);
        Ok(())
    }
}
