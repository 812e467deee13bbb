//! Frees a pod that the kubelet cannot start, because the name that it asks for is reserved.
//!
//! The kubelet takes the sandbox or container with the latest time for the newest, and numbers the next
//! attempt after it. When the clock has gone back, that is a dead one whose successor exists already.

use std::collections::BTreeMap;

use common::problem::Problem;
use common::program::Context;
use proto::cri::{Container, ContainerState, PodSandbox, PodSandboxState};

use crate::code::Code;
use crate::containerd::Containerd;
use crate::pods::Cri;

/// One attempt to run a pod's sandbox, or one of its containers.
#[derive(Debug)]
struct Attempt {
    id: String,
    /// `NAMESPACE/NAME`.
    pod: String,
    pod_uid: String,
    /// `None` for a sandbox.
    container: Option<String>,
    number: u32,
    created: i64,
    is_dead: bool,
}

/// Returns why any was not removed.
pub async fn clear(containerd: &Containerd, context: &Context, dry_run: bool) -> Vec<Problem> {
    let cri = Cri::new(containerd);
    // CRI refuses calls for a moment after containerd has started. A later pass sees what this one misses.
    let (Ok(containers), Ok(sandboxes)) = (cri.containers().await, cri.sandboxes().await) else {
        return Vec::new();
    };
    let attempts = attempts(&sandboxes, &containers);
    let mut problems = Vec::new();
    for Attempt { id, pod, container, .. } in out_of_order(&attempts) {
        let removed = match (context.obstacle(dry_run), container) {
            (Some(why), _) => Err(why.to_owned()),
            (None, Some(_)) => cri.remove_container(id).await.map_err(|error| error.to_string()),
            (None, None) => cri.remove_sandbox(id).await.map_err(|error| error.to_string()),
        };
        let what = container.as_ref().map_or("sandbox".into(), |name| format!("container {name}"));
        let cause = format!(
            "The clock has gone back, so a dead {what} of the pod {pod} looks newer than its successor, and stops the pod."
        );
        match removed {
            Ok(()) => {
                let message = format!("{cause} It was removed.");
                let repair = Problem::repaired(Code::ReservedName, pod, message);
                context.reporter.repaired("remove", "reserved-name", repair);
            }
            Err(why) => {
                let message = format!("{cause} It was not removed ({why}).");
                let remedy = "Fix that cause, or set the clock right.";
                problems.push(Problem::error(Code::ReservedName, pod, message, remedy));
            }
        }
    }
    problems
}

/// Containers come first, since a sandbox takes its own with it.
fn attempts(sandboxes: &[PodSandbox], containers: &[Container]) -> Vec<Attempt> {
    let of_sandbox = |sandbox: &PodSandbox| {
        let pod = sandbox.metadata.as_ref()?;
        let mut own = containers.iter().filter(|it| it.pod_sandbox_id == sandbox.id);
        Some(Attempt {
            id: sandbox.id.clone(),
            pod: format!("{}/{}", pod.namespace, pod.name),
            pod_uid: pod.uid.clone(),
            container: None,
            number: pod.attempt,
            created: sandbox.created_at,
            // Containers can outlive their sandbox, and removing it would kill them.
            is_dead: sandbox.state() == PodSandboxState::SandboxNotready && own.all(is_dead),
        })
    };
    let of_container = |container: &Container| {
        let sandbox = sandboxes.iter().find(|it| it.id == container.pod_sandbox_id)?;
        let metadata = container.metadata.as_ref()?;
        Some(Attempt {
            id: container.id.clone(),
            container: Some(metadata.name.clone()),
            number: metadata.attempt,
            created: container.created_at,
            is_dead: is_dead(container),
            ..of_sandbox(sandbox)?
        })
    };
    let sandboxes = sandboxes.iter().filter_map(of_sandbox);
    containers.iter().filter_map(of_container).chain(sandboxes).collect()
}

fn is_dead(container: &Container) -> bool {
    matches!(container.state(), ContainerState::ContainerExited | ContainerState::ContainerCreated)
}

/// The dead attempts that have a later time than the last attempt of their sandbox or container.
fn out_of_order(attempts: &[Attempt]) -> Vec<&Attempt> {
    let mut series = BTreeMap::<_, Vec<_>>::new();
    // containerd 2 has no time for a sandbox that a cut left half made. It reserves no name for it either.
    for attempt in attempts.iter().filter(|attempt| attempt.created > 0) {
        series.entry((&attempt.pod_uid, &attempt.container)).or_default().push(attempt);
    }
    let hides_successor = |attempt: &&Attempt| {
        let all = series.get(&(&attempt.pod_uid, &attempt.container)).into_iter().flatten();
        let last = all.max_by_key(|it| it.number);
        last.is_some_and(|last| last.number > attempt.number && last.created < attempt.created)
    };
    attempts.iter().filter(|attempt| attempt.is_dead).filter(hides_successor).collect()
}

#[cfg(test)]
mod tests {
    use proto::cri::{ContainerMetadata, PodSandboxMetadata};

    use super::*;

    fn sandbox(uid: &str, attempt: u32, created_at: i64, is_ready: bool) -> PodSandbox {
        let metadata = PodSandboxMetadata { uid: uid.into(), attempt, ..Default::default() };
        let (id, state) = (format!("{uid}{attempt}"), i32::from(!is_ready));
        PodSandbox { id, metadata: Some(metadata), state, created_at }
    }

    fn container(
        sandbox: &str,
        name: &str,
        attempt: u32,
        created_at: i64,
        state: i32,
    ) -> Container {
        Container {
            id: format!("{name}{attempt}"),
            pod_sandbox_id: sandbox.into(),
            metadata: Some(ContainerMetadata { name: name.into(), attempt }),
            state,
            created_at,
            ..Default::default()
        }
    }

    const RUNNING: i32 = ContainerState::ContainerRunning as i32;
    const EXITED: i32 = ContainerState::ContainerExited as i32;

    fn removed(sandboxes: &[PodSandbox], containers: &[Container]) -> Vec<String> {
        out_of_order(&attempts(sandboxes, containers)).iter().map(|it| it.id.clone()).collect()
    }

    #[test]
    fn only_dead_attempts_that_look_newer_than_a_successor_go() {
        let sandboxes = [
            sandbox("a", 0, 10, false),
            sandbox("a", 1, 90, false),
            sandbox("a", 2, 50, true),
            // The kubelet takes the right one for the newest here.
            sandbox("b", 0, 90, false),
            sandbox("b", 1, 50, false),
            sandbox("b", 2, 99, true),
        ];
        let containers = [
            container("a0", "app", 3, 80, EXITED),
            container("a2", "app", 4, 51, RUNNING),
            container("a0", "done", 0, 80, EXITED),
        ];
        assert_eq!(removed(&sandboxes, &containers), ["app3", "a1"]);
    }

    #[test]
    fn a_sandbox_stays_while_anything_in_it_runs_or_its_successor_has_no_time() {
        let successor = sandbox("a", 1, 50, true);
        assert!(removed(&[sandbox("a", 0, 90, true), successor.clone()], &[]).is_empty());
        let (dead, running) = (sandbox("a", 0, 90, false), container("a0", "app", 0, 91, RUNNING));
        assert!(removed(&[dead.clone(), successor], &[running]).is_empty());
        assert!(
            removed(&[dead, sandbox("a", 1, -6_795_364_578_871_345_152, false)], &[]).is_empty()
        );
    }
}
