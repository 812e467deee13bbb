//! Finding out whether a second PV names a volume, at the last moment before its deletion.
//!
//! Listing all PVs for each deletion would cost too much, and the watch alone may lag. But it
//! delivers changes in order. So the deletion writes a mark on its own PV, and once the watch has
//! delivered that mark, it has delivered every PV that was made before.

use std::cell::RefCell;

use futures::channel::oneshot;
use k8s_openapi::api::core::v1::PersistentVolume;
use kube::ResourceExt;

use super::objects::{self, DELETION};

#[derive(Default)]
pub struct Barrier {
    waiting: RefCell<Vec<(String, oneshot::Sender<Option<String>>)>>,
}

impl Barrier {
    /// A new value for the annotation [`DELETION`], and the name of the second PV, if there is
    /// one when the watch shows that value.
    pub fn mark(&self) -> (String, oneshot::Receiver<Option<String>>) {
        let mark = format!("started ({:016x})", fastrand::u64(..));
        let (sender, receiver) = oneshot::channel();
        self.waiting.borrow_mut().push((mark.clone(), sender));
        (mark, receiver)
    }

    /// Takes the watch's whole list, after each change to it.
    pub fn observe<'a>(&self, volumes: impl Iterator<Item = &'a PersistentVolume>) {
        let mut waiting = self.waiting.borrow_mut();
        waiting.retain(|(_, sender)| !sender.is_canceled());
        if waiting.is_empty() {
            return;
        }
        let volumes: Vec<_> = volumes.collect();
        for pv in &volumes {
            let Some(shown) = pv.annotations().get(DELETION) else { continue };
            for (_, sender) in waiting.extract_if(.., |(mark, _)| mark == shown) {
                let twin = volumes.iter().find(|other| objects::is_twin(pv, other));
                // The deletion may have given up waiting.
                let _ = sender.send(twin.map(|twin| twin.name_any()));
            }
        }
    }
}
