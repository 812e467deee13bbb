//! From what the cluster and the pool hold, to what has to be done.

use std::cell::LazyCell;
use std::collections::{HashMap, HashSet};

use k8s_openapi::api::core::v1::{ObjectReference, PersistentVolume, PersistentVolumeClaim};
use k8s_openapi::api::storage::v1::{CSIStorageCapacity, StorageClass};
use kube::{Resource, ResourceExt};

use super::binding::{Binding, Context};
use super::capacity::{self, Published};
use super::objects::{self, Twins};
use super::survey::Survey;
use super::task::Task;
use crate::names::FINALIZER;
use crate::pool::{Claim, Filesystem};
use crate::volume::create::Order;
use crate::volume::mount_flags::MountFlags;
use crate::volume::wish::{SizeRange, Wish};

/// Can only be built from whole lists, so "the API was down" never reaches here as "nothing exists".
pub struct View<'a> {
    pub node: &'a str,
    pub claims: Vec<&'a PersistentVolumeClaim>,
    pub volumes: Vec<&'a PersistentVolume>,
    pub classes: Vec<&'a StorageClass>,
    /// This node's. `None` if they cannot be listed, which holds nothing else up.
    pub capacities: Option<Vec<&'a CSIStorageCapacity>>,
    pub survey: &'a Survey,
    pub adopted: &'a Adopted,
    /// Why nothing may be deleted for now.
    pub safe_mode: Option<&'a str>,
}

/// The PVs that the pool's records are known to agree with: by UID, the resource version and the context.
pub type Adopted = HashMap<String, (Option<String>, Context)>;

pub fn decide(view: &View<'_>) -> Vec<Task> {
    // Most looks find no claim that waits, and so need none of these.
    let volumes = LazyCell::new(|| by_name(view));
    let reserved = LazyCell::new(|| reserved_claims(view));
    let mut tasks: Vec<_> = view.classes.iter().map(|class| advertise(class, view)).collect();
    tasks.extend(capacities_without_class(view).map(Task::Withdraw));
    let twins = Twins::among(view.volumes.iter().copied());
    let terminating =
        view.claims.iter().filter(|claim| claim.metadata.deletion_timestamp.is_some());
    let terminating: HashSet<_> = terminating.map(|claim| &claim.metadata.uid).collect();
    tasks.extend(view.volumes.iter().filter_map(|pv| {
        let is_claim_deleted =
            objects::claim_of(pv).is_some_and(|owner| terminating.contains(&owner.uid));
        for_volume(pv, twins.of(pv), is_claim_deleted, view)
    }));
    tasks.extend(
        view.claims.iter().filter(|claim| claim.metadata.deletion_timestamp.is_none()).filter_map(
            |claim| match objects::bound_to(claim) {
                Some(name) => for_bound_claim(claim, (*volumes).get(name)?, view.node),
                None if volumes.contains_key(volume_name(claim).as_str()) => None,
                None if reserved.contains(&(&claim.metadata.namespace, &claim.metadata.name)) => {
                    None
                }
                None => for_pending_claim(claim, view),
            },
        ),
    );
    for (id, owner) in &view.survey.provisional {
        let awaited = view.claims.iter().any(|claim| awaits(claim, &owner.uid, view.node));
        if (!awaited && view.safe_mode.is_none()) || volumes.contains_key(id.as_str()) {
            tasks.push(Task::Settle(id.clone(), owner.clone()));
        }
    }
    // A start calls for one of these for each PV, and no pod waits for them.
    tasks.sort_by_key(|task| matches!(task, Task::Adopt(_)));
    tasks
}

/// Whether `claim` is the one with `uid`, and still waits for a volume on `node`.
pub fn awaits(claim: &PersistentVolumeClaim, uid: &str, node: &str) -> bool {
    claim.metadata.uid.as_deref() == Some(uid)
        && objects::selected_node(claim) == Some(node)
        && objects::bound_to(claim).is_none()
}

/// With the version that was judged, so that acting can insist on it.
fn reference(object: &impl Resource<DynamicType = ()>) -> ObjectReference {
    ObjectReference { resource_version: object.resource_version(), ..object.object_ref(&()) }
}

fn volume_name(claim: &PersistentVolumeClaim) -> String {
    format!("pvc-{}", claim.metadata.uid.as_deref().unwrap_or_default())
}

fn advertise(class: &StorageClass, view: &View<'_>) -> Task {
    let survey = view.survey;
    // A class with a mistake shows room too. Otherwise no node would ever be asked, and so none
    // could say on the claim what the mistake is.
    let bytes =
        match class_wish(class).map(|wish| (wish.plan(SizeRange::default(), survey.means), wish)) {
            Ok((Ok(_) | Err(crate::error::Error::NoRoom(_)), wish)) => {
                wish.room(survey.available, survey.means)
            }
            _ => survey.available,
        };
    let class_uid = class.uid().unwrap_or_default();
    let published = published(&capacity::name(view.node, &class_uid), view);
    Task::Advertise { class: class.name_any(), class_uid, bytes, published }
}

fn published(name: &str, view: &View<'_>) -> Published {
    let Some(capacities) = &view.capacities else { return Published::Unowned };
    let Some(capacity) = capacities.iter().find(|capacity| capacity.name_any() == name) else {
        return Published::Missing;
    };
    let node = capacity.owner_references().iter().find(|owner| owner.kind == "Node");
    node.map_or(Published::Unowned, |node| Published::OwnedBy(node.uid.clone()))
}

fn capacities_without_class(view: &View<'_>) -> impl Iterator<Item = String> {
    let wanted =
        |class: &&StorageClass| capacity::name(view.node, &class.uid().unwrap_or_default());
    let wanted: HashSet<_> = view.classes.iter().map(wanted).collect();
    let names = view.capacities.iter().flatten().map(|capacity| capacity.name_any());
    names.filter(move |name| !wanted.contains(name))
}

fn by_name<'a>(view: &View<'a>) -> HashMap<&'a str, &'a PersistentVolume> {
    view.volumes.iter().filter_map(|pv| Some((pv.metadata.name.as_deref()?, *pv))).collect()
}

/// A PV that somebody has reserved for a claim by name must not lose it to an empty volume.
fn reserved_claims<'a>(view: &View<'a>) -> HashSet<(&'a Option<String>, &'a Option<String>)> {
    let owners = view.volumes.iter().filter_map(|pv| objects::claim_of(pv));
    let by_name_alone = owners.filter(|owner| owner.uid.as_deref().is_none_or(str::is_empty));
    by_name_alone.map(|owner| (&owner.namespace, &owner.name)).collect()
}

/// `twin` is another PV that names the same volume.
fn for_volume(
    pv: &PersistentVolume,
    twin: Option<&PersistentVolume>,
    is_claim_deleted: bool,
    view: &View<'_>,
) -> Option<Task> {
    let context = Context { has_twin: twin.is_some(), is_claim_deleted };
    // Last, as it costs the most, and most PVs call for nothing.
    let binding = || Binding::of(pv, view.node, context);
    let unless_in_safe_mode = |task: fn(Binding) -> Task| {
        let binding = binding().filter(|binding| binding.is_tied)?;
        Some(match view.safe_mode {
            Some(why) => {
                Task::Keep(binding, format!("nothing is deleted until this is mended: {why}"))
            }
            None => task(binding),
        })
    };
    let is_deleted = pv.metadata.deletion_timestamp.is_some();
    if objects::is_released_for_deletion(pv) {
        match twin {
            None => return unless_in_safe_mode(Task::Reclaim),
            Some(twin) if !is_deleted => {
                let binding = binding().filter(|binding| binding.is_tied)?;
                return Some(Task::Keep(binding, kept_for(&twin.name_any())));
            }
            Some(_) => {}
        }
    }
    let is_pinned = is_deleted && pv.finalizers().iter().any(|name| name == FINALIZER);
    let may_yet_be_released =
        || objects::has_policy_delete(pv) && matches!(objects::phase(pv), "Bound" | "Pending");
    if is_pinned && !may_yet_be_released() {
        return unless_in_safe_mode(Task::Unpin);
    }
    let is_adopted = view.adopted.get(pv.metadata.uid.as_ref()?).is_some_and(|(version, known)| {
        *version == pv.metadata.resource_version && *known == context
    });
    if is_adopted || objects::phase(pv) == "Pending" {
        return None;
    }
    binding().map(Task::Adopt)
}

pub fn kept_for(twin: &str) -> String {
    format!("the PV {twin} has the same volume, so the data stays; delete this PV")
}

fn for_bound_claim(
    claim: &PersistentVolumeClaim,
    pv: &PersistentVolume,
    node: &str,
) -> Option<Task> {
    let size = objects::growth(claim)?;
    let id = objects::handle(pv, node)
        .filter(|_| objects::claim_of(pv).is_some_and(|owner| owner.uid == claim.metadata.uid))?;
    // Our credential may write only to claims that say that they are this node's.
    if objects::selected_node(claim).is_none() {
        let why = format!(
            "it was bound by hand; to let it grow, annotate it with {}={node}",
            objects::SELECTED_NODE
        );
        return Some(Task::Refuse { object: reference(claim), reason: "VolumeResizeFailed", why });
    }
    Some(Task::Grow { claim: reference(claim), pv: pv.name_any(), id, size })
}

/// A volume populator fills a second, plain claim, and then moves its PV to this one.
fn is_for_a_populator(claim: &PersistentVolumeClaim) -> bool {
    let source = claim.spec.as_ref().and_then(|spec| spec.data_source_ref.as_ref());
    let group = source.and_then(|source| source.api_group.as_deref());
    !matches!(group, None | Some("" | "snapshot.storage.k8s.io"))
}

fn for_pending_claim(claim: &PersistentVolumeClaim, view: &View<'_>) -> Option<Task> {
    if is_for_a_populator(claim) {
        return None;
    }
    let name = claim
        .spec
        .as_ref()?
        .storage_class_name
        .as_ref()
        .or(claim.annotations().get("volume.beta.kubernetes.io/storage-class"))?;
    let class = view.classes.iter().find(|class| class.metadata.name.as_ref() == Some(name))?;
    let order = match objects::selected_node(claim) {
        Some(_) => order(claim, class),
        None if class.volume_binding_mode.as_deref() == Some("WaitForFirstConsumer") => {
            return None;
        }
        None => Err(format!(
            "volumeBindingMode Immediate is not supported: the StorageClass {name} needs WaitForFirstConsumer"
        )),
    };
    Some(match order {
        Ok(order) => {
            let policy = class.reclaim_policy.clone().unwrap_or_else(|| "Delete".into());
            Task::Provision { claim: reference(claim), order: Box::new(order), policy }
        }
        Err(why) => Task::Refuse { object: reference(claim), reason: "ProvisioningFailed", why },
    })
}

fn class_wish(class: &StorageClass) -> Result<Wish, String> {
    let in_class = |error| format!("in the StorageClass {}, {error}", class.name_any());
    let mut wish = Wish::from_parameters(class.parameters.iter().flatten()).map_err(in_class)?;
    wish.flags =
        MountFlags::parse(class.mount_options.as_deref().unwrap_or_default()).map_err(in_class)?;
    Ok(wish)
}

fn order(claim: &PersistentVolumeClaim, class: &StorageClass) -> Result<Order, String> {
    let spec = claim.spec.clone().unwrap_or_default();
    let access_modes = spec.access_modes.unwrap_or_default();
    if let Some(mode) = access_modes
        .iter()
        .find(|mode| !matches!(mode.as_str(), "ReadWriteOnce" | "ReadWriteOncePod"))
    {
        return Err(format!("{mode} is not supported: a volume is on one node; use ReadWriteOnce"));
    }
    for (field, is_set) in [
        ("dataSource", spec.data_source.is_some()),
        ("dataSourceRef", spec.data_source_ref.is_some()),
        ("selector", spec.selector.is_some()),
        (
            "volumeAttributesClassName",
            spec.volume_attributes_class_name.is_some_and(|name| !name.is_empty()),
        ),
    ] {
        if is_set {
            return Err(format!("{field} is not supported; make the claim again without it"));
        }
    }
    let mut wish = class_wish(class)?;
    if spec.volume_mode.as_deref() == Some("Block") {
        wish.filesystem = Some(Filesystem::None);
    }
    let at_least = objects::requested(claim)
        .ok_or("the storage request is not a size that a volume can have")?;
    let at_most =
        objects::storage(spec.resources.as_ref().and_then(|resources| resources.limits.as_ref()));
    let owner = Claim {
        namespace: claim.namespace().unwrap_or_default(),
        name: claim.name_any(),
        uid: claim.uid().unwrap_or_default(),
        storage_class: class.name_any(),
        access_modes,
        mount_options: class.mount_options.clone().unwrap_or_default(),
    };
    Ok(Order {
        name: volume_name(claim),
        wish,
        size: SizeRange { at_least, at_most },
        claim: Some(owner),
        provisional: true,
    })
}

#[cfg(test)]
mod tests;
