//! An API server that holds PVs and claims, and a pool in a temporary folder.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use common::api::Credential;
use k8s_openapi::api::core::v1::PersistentVolume;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::driver::Driver;
use crate::drivers::Drivers;
use crate::names::TOPOLOGY_KEY;
use crate::pool::PoolConfig;
use crate::provisioner::barrier::WatchBarrier;
use crate::provisioner::executor::Executor;
use crate::provisioner::task::Task;

#[derive(Default)]
pub struct Store {
    /// By name.
    pub objects: BTreeMap<String, Value>,
    /// Objects that somebody else writes just before the next patch arrives.
    pub racing: Vec<Value>,
    /// Every request is refused, as with a revoked token.
    pub is_revoked: bool,
    /// Requests for the object of this name are forbidden.
    pub forbidden: Option<&'static str>,
    version: u64,
}

pub struct Cluster {
    pub folder: TempDir,
    pub driver: Driver,
    drivers: Drivers,
    pub credential: Credential,
    store: Arc<Mutex<Store>>,
}

impl Cluster {
    pub fn start() -> Self {
        let folder = tempfile::tempdir_in("/var/tmp").unwrap();
        let at = |name| folder.path().join(name);
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let kubeconfig = format!(
            "clusters: [{{name: c, cluster: {{server: 'http://{}'}}}}]\n\
             contexts: [{{name: x, context: {{cluster: c}}}}]\ncurrent-context: x",
            listener.local_addr().unwrap()
        );
        std::fs::write(at("kubeconfig"), kubeconfig).unwrap();
        let store = Arc::<Mutex<Store>>::default();
        let served = Arc::clone(&store);
        std::thread::spawn(move || listener.incoming().for_each(|it| serve(it.unwrap(), &served)));
        let config = PoolConfig {
            path: at("pool"),
            known_pools: at("known"),
            kubelet_root: at(""),
            reserve: Some("0%".parse().unwrap()),
            ..PoolConfig::default()
        };
        let drivers = Drivers::new("here", config, std::iter::empty());
        let (driver, credential) = (drivers.default_pool().clone(), at("kubeconfig"));
        Self {
            folder,
            driver,
            drivers,
            credential: Credential::new(&Default::default(), credential),
            store,
        }
    }

    pub fn restart_with(&mut self, config: PoolConfig) {
        self.drivers = Drivers::new("here", config, std::iter::empty());
        self.driver = self.drivers.default_pool().clone();
    }

    /// Adds the pool `fast` on the same filesystem, and makes it the one whose tasks run.
    pub fn switch_to_a_named_pool(&mut self) {
        let (default, at) = (self.driver.config().clone(), |name| self.folder.path().join(name));
        let named = PoolConfig {
            path: at("fast"),
            name: Some("fast".into()),
            known_pools: at("known-fast"),
            ..default.clone()
        };
        self.drivers = Drivers::new("here", default, [named].into_iter());
        self.driver = self.drivers.for_pool(Some("fast")).clone();
    }

    pub fn store(&self) -> MutexGuard<'_, Store> {
        self.store.lock().unwrap()
    }

    pub fn pvs(&self) -> Vec<PersistentVolume> {
        let store = self.store();
        let pvs = store.objects.values().filter(|object| object["kind"] == "PersistentVolume");
        pvs.map(|pv| serde_json::from_value(pv.clone()).unwrap()).collect()
    }

    /// Runs the task, and polls the store in place of a watch.
    pub async fn execute(&self, task: &Task) -> Result<(), String> {
        let barrier = WatchBarrier::default();
        let executor = Executor {
            driver: &self.driver,
            drivers: &self.drivers,
            credential: &self.credential,
            barrier: &barrier,
            ephemeral_claims: &Default::default(),
        };
        let watch = async {
            loop {
                tokio::time::sleep(Duration::from_millis(1)).await;
                // The watch of unlabelled PVs may lag for any time.
                barrier.observe(self.pvs().iter().filter(|it| it.metadata.labels.is_some()));
            }
        };
        tokio::select! {
            result = executor.execute(task) => result.map_err(|error| format!("{error:#}")),
            never = watch => never,
        }
    }
}

impl Store {
    pub fn put(&mut self, mut object: Value) -> Value {
        self.version += 1;
        object["metadata"]["resourceVersion"] = self.version.to_string().into();
        self.objects.insert(object["metadata"]["name"].as_str().unwrap().into(), object.clone());
        object
    }

    pub fn patch(&mut self, name: &str, patch: &Value) -> Result<Value, u16> {
        let mut object = self.objects.get(name).ok_or(404_u16)?.clone();
        for precondition in ["uid", "resourceVersion"] {
            let wanted = &patch["metadata"][precondition];
            if !wanted.is_null() && *wanted != object["metadata"][precondition] {
                return Err(409);
            }
        }
        merge(&mut object, patch);
        Ok(self.put(object))
    }

    fn answer(&mut self, method: &str, name: &str, body: Value) -> Result<Value, u16> {
        match method {
            _ if self.is_revoked => Err(401),
            _ if self.forbidden == Some(name) => Err(403),
            "GET" if name == "persistentvolumes" => {
                let is_unlabelled = |it: &&Value| {
                    it["kind"] == "PersistentVolume"
                        && it["metadata"]["labels"][TOPOLOGY_KEY].is_null()
                };
                let items: Vec<_> = self.objects.values().filter(is_unlabelled).collect();
                Ok(json!({"metadata": {"resourceVersion": "1"}, "items": items}))
            }
            "GET" => self.objects.get(name).cloned().ok_or(404),
            "DELETE" => self.objects.remove(name).ok_or(404),
            "PATCH" => {
                for object in std::mem::take(&mut self.racing) {
                    self.put(object);
                }
                self.patch(name, &body)
            }
            _ if name == "events" => Ok(body),
            _ => {
                let mut object = body;
                object["metadata"]["uid"] = format!("made-{}", self.version).into();
                Ok(self.put(object))
            }
        }
    }
}

fn merge(object: &mut Value, patch: &Value) {
    for (key, value) in patch.as_object().unwrap() {
        match value {
            Value::Object(_) => merge(&mut object[key], value),
            Value::Null => drop(object.as_object_mut().map(|object| object.remove(key))),
            _ if key == "$deleteFromPrimitiveList/finalizers" => object["finalizers"] = json!([]),
            _ if key == "finalizers" && *value == json!([]) => {}
            _ => object[key] = value.clone(),
        }
    }
}

fn serve(mut stream: TcpStream, store: &Mutex<Store>) {
    let mut reader = BufReader::new(&stream);
    let lines = reader.by_ref().lines().map(Result::unwrap);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let body = serde_json::from_reader(reader.take(length.unwrap_or(0))).unwrap_or_default();
    let request: Vec<_> = head[0].split([' ', '?']).collect();
    let name = request[1].rsplit('/').next().unwrap();
    let (code, answer) = match store.lock().unwrap().answer(request[0], name, body) {
        Ok(object) => (200, object),
        Err(code) => {
            let reason = if code == 404 { "NotFound" } else { "Conflict" };
            (code, json!({"status": "Failure", "code": code, "reason": reason, "message": reason}))
        }
    };
    write!(stream, "HTTP/1.1 {code} \r\nConnection: close\r\n\r\n{answer}").unwrap();
}
