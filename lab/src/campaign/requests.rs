//! The changes that the load asks for. On the machine the API server loses power with the node, so
//! a request that got no answer is made again after the boot, as its sender would.

use std::collections::VecDeque;

use anyhow::Result;
use serde_json::Value;

use crate::Namespace;

/// Each can be repeated without harm.
#[derive(Debug)]
pub enum Request {
    Apply(Vec<Value>),
    Kubectl(String),
    OnNode(String),
}

#[derive(Debug, Default)]
pub struct Requests(VecDeque<Request>);

impl Requests {
    /// Makes the request now if it can. If not, [`Self::catch_up`] makes it, or says why that fails.
    pub fn make(&mut self, namespace: &Namespace<'_>, request: Request) {
        self.0.push_back(request);
        let _ = self.catch_up(namespace);
    }

    /// Makes the requests that are left, in their order.
    pub fn catch_up(&mut self, namespace: &Namespace<'_>) -> Result<()> {
        while let Some(request) = self.0.front() {
            match request {
                Request::Apply(objects) => namespace.apply(objects)?,
                Request::Kubectl(line) => drop(namespace.kubectl(line)?),
                Request::OnNode(script) => drop(namespace.lab.sh(script)?),
            }
            self.0.pop_front();
        }
        Ok(())
    }
}
