//! [`Namespace`] applies manifests in one Kubernetes namespace, and runs and waits for its pods.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::{Lab, SCRIPT, wait};

#[derive(Clone, Debug)]
pub struct Namespace<'a> {
    pub lab: &'a Lab,
    pub name: String,
}

impl<'a> Namespace<'a> {
    pub fn create(lab: &'a Lab, name: &str) -> Result<Self> {
        lab.kubectl(&format!("create namespace {name}"))?;
        let this = Self { lab, name: name.into() };
        wait::until("the namespace has its service account", || {
            this.get("serviceaccount/default")
        })?;
        Ok(this)
    }

    pub fn apply(&self, objects: &[Value]) -> Result<()> {
        self.submit("apply", objects)
    }

    /// Like [`Self::apply`] for new objects, with half as many requests.
    pub fn create_all(&self, objects: &[Value]) -> Result<()> {
        self.submit("create", objects)
    }

    /// The name of the PV that `claim` is bound to.
    pub fn volume_of(&self, claim: &str) -> Result<String> {
        let claim = self.get(&format!("pvc/{claim}"))?;
        Ok(claim["spec"]["volumeName"].as_str().context("the claim is not bound")?.into())
    }

    fn submit(&self, verb: &str, objects: &[Value]) -> Result<()> {
        let list = json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string();
        let arguments = ["-n", &self.name, verb, "--validate=false", "-f", "-"];
        self.lab.kubectl_with(&arguments, list.as_bytes()).map(drop)
    }

    pub fn kubectl(&self, line: &str) -> Result<String> {
        self.lab.kubectl(&format!("-n {} {line}", self.name))
    }

    pub fn get(&self, what: &str) -> Result<Value> {
        self.lab.get(&format!("-n {} {what}", self.name))
    }

    pub fn list(&self, what: &str) -> Result<Vec<Value>> {
        self.lab.list(&format!("-n {} {what}", self.name))
    }

    /// Runs `script` in the pod, which may be `deployment/NAME`.
    pub fn exec(&self, pod: &str, script: &str) -> Result<String> {
        self.lab.kubectl_with(&["-n", &self.name, "exec", pod, "--", "sh", "-ec", script], b"")
    }

    /// Runs `act` while `script` runs in the pod, and then ends the script. Each line that the
    /// script prints is passed to `on_line`.
    pub fn exec_during<T>(
        &self,
        pod: &str,
        script: &str,
        on_line: impl Fn(&str) + Sync,
        act: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let script = format!("({script}) &\ncat; kill 0");
        let mut exec = Command::new(SCRIPT);
        exec.args(["kubectl", "-n", &self.name, "exec", "-i", pod, "--", "sh", "-c", &script]);
        exec.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut kubectl = exec.spawn().context("cannot run kubectl")?;
        let output = BufReader::new(kubectl.stdout.take().context("kubectl has no output")?);
        std::thread::scope(|scope| {
            scope.spawn(|| output.lines().map_while(Result::ok).for_each(|line| on_line(&line)));
            let result = act();
            kubectl.kill()?;
            kubectl.wait()?;
            result
        })
    }

    /// Returns the pods. It fails unless there are `count`, and each is Ready in this boot.
    pub fn ready_pods(&self, count: usize) -> Result<Vec<Value>> {
        let pods = self.list("pods")?;
        ensure!(pods.len() == count, "there are {} pods", pods.len());
        self.check_ready(&pods)?;
        Ok(pods)
    }

    /// Returns the pods with the label `app=NAME`.
    pub fn app(&self, name: &str) -> Result<Vec<Value>> {
        self.list(&format!("pods -l app={name}"))
    }

    /// Waits until the app has just one pod, which is Ready in this boot, and returns its UID.
    pub fn await_app(&self, name: &str) -> Result<Value> {
        wait::until(&format!("{name} has one pod, which is Ready"), || {
            let pods = self.app(name)?;
            ensure!(pods.len() == 1, "it has {}", pods.len());
            self.check_ready(&pods).map(|()| pods[0]["metadata"]["uid"].clone())
        })
    }

    /// Fails unless each of `pods` is Ready in this boot.
    pub fn check_ready(&self, pods: &[Value]) -> Result<()> {
        let tasks = self.lab.sh("ctr -n k8s.io tasks list")?;
        let running = tasks.lines().filter(|task| task.contains("RUNNING"));
        let running: Vec<_> = running.filter_map(|task| task.split_whitespace().next()).collect();
        pods.iter().try_for_each(|pod| check_ready(pod, &running))
    }

    pub fn await_ready(&self, count: usize) -> Result<Vec<Value>> {
        wait::until(&format!("{count} pods are Ready"), || self.ready_pods(count))
    }

    /// Annotates the pod, so that the kubelet syncs its volumes now and not in a minute or more.
    pub fn nudge(&self, pod: &str) -> Result<()> {
        let stamp = fastrand::u64(..);
        self.kubectl(&format!("annotate --overwrite pod/{pod} lab/nudge={stamp}")).map(drop)
    }

    /// Waits for an event on the object `name` that contains `words`.
    pub fn await_event(&self, name: &str, words: &str) -> Result<()> {
        wait::until(&format!("{name} has an event with {words:?}"), || {
            let events =
                self.kubectl(&format!("get events --field-selector involvedObject.name={name}"))?;
            ensure!(events.contains(words), "it has:\n{events}");
            Ok(())
        })
    }

    /// Deletes the pods and claims, and waits until they and their volumes have gone.
    pub fn clear(&self) -> Result<()> {
        self.kubectl(
            "delete daemonsets,deployments,statefulsets,jobs,poddisruptionbudgets,pods,pvc --all --wait=false",
        )?;
        wait::until("the pods, claims and PVs have gone", || {
            let mut left = self.list("pods,pvc,pv")?;
            // A test that runs beside this one may have volumes too.
            left.retain(|it| {
                it["spec"]["claimRef"]["namespace"].as_str().is_none_or(|name| name == self.name)
            });
            let names: Vec<_> = left.iter().map(|it| &it["metadata"]["name"]).collect();
            ensure!(names.is_empty(), "left: {names:?}");
            Ok(())
        })
    }
}

/// Fails unless the pod is Ready and its container is among the runtime's running `tasks`.
///
/// The status alone is not enough: after a cut, the API server still shows that of the last boot.
pub(crate) fn check_ready(pod: &Value, tasks: &[impl AsRef<str>]) -> Result<()> {
    let name = &pod["metadata"]["name"];
    ensure!(pod["metadata"]["deletionTimestamp"].is_null(), "{name} is being deleted");
    ensure!(has_condition(pod, "Ready"), "{name} is not Ready: {}", pod["status"]);
    let container = pod["status"]["containerStatuses"][0]["containerID"].as_str();
    let (_, id) = container.and_then(|id| id.split_once("://")).context("it has no container")?;
    ensure!(tasks.iter().any(|task| task.as_ref() == id), "{name} was Ready before this boot");
    Ok(())
}

pub(crate) fn has_condition(object: &Value, kind: &str) -> bool {
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    conditions.any(|condition| condition["type"] == kind && condition["status"] == "True")
}
