//! Brings a new container image to the node, by an import from a file, as at an offline site, or by
//! a pull from a registry.

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::manifests::{pod, with};
use crate::{Lab, Namespace};

const FOLDER: &str = "/var/lib/lab-images";

/// The registry is a folder that busybox's web server serves. The server takes a media type only from
/// the end of a name. So the tag ends in `.oci`, and the manifest's digest is a folder with such an index page.
const REGISTRY_SETTINGS: &str = ".oci:application/vnd.oci.image.manifest.v1+json\nI:1.oci";
const REGISTRY: &str = "127.0.0.1:5000";

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Source {
    Import,
    Pull,
}

/// An image that the runtime does not have yet. Its archive is synced to the disk, so a cut cannot
/// damage that.
#[derive(Debug)]
pub struct NewImage {
    name: String,
    source: Source,
}

impl NewImage {
    pub fn prepare(lab: &Lab, name: &str, source: Source) -> Result<Self> {
        lab.put_image(name, &format!("{FOLDER}/{name}.tar"))?;
        if source == Source::Pull {
            let unit = format!(
                "[Service]\nExecStart=/usr/bin/busybox httpd -f -p {REGISTRY} -h {FOLDER}\n[Install]\nWantedBy=multi-user.target\n"
            );
            let script = format!(
                r#"cat >/etc/systemd/system/registry.service; cd {FOLDER}; echo '{REGISTRY_SETTINGS}' >httpd.conf
                   tar -xf {name}.tar --transform 's,blobs/sha256/,v2/{name}/blobs/sha256:,'
                   digest=$(grep -o 'sha256:[0-9a-f]*' index.json); cd v2/{name}; mkdir -p manifests/$digest
                   ln blobs/$digest manifests/1.oci; ln blobs/$digest manifests/$digest/1.oci
                   ln -sf {FOLDER}/httpd.conf /etc/; systemctl enable --now registry; sync -f /"#
            );
            lab.sh_with(&script, &unit)?;
        }
        Ok(Self { name: name.into(), source })
    }

    /// The name to put in a pod spec.
    pub fn reference(&self) -> String {
        match self.source {
            Source::Import => format!("lab/{}:1", self.name),
            Source::Pull => format!("{REGISTRY}/{}:1.oci", self.name),
        }
    }

    /// The command that imports the image on the node, or `None` if the kubelet pulls it.
    pub fn import(&self) -> Option<String> {
        let command = format!("ctr -n k8s.io images import {FOLDER}/{}.tar", self.name);
        (self.source == Source::Import).then_some(command)
    }

    /// A pod that runs the image.
    pub fn pod(&self, name: &str) -> Value {
        with(pod(name), "spec.containers.0.image", self.reference().into())
    }

    /// With the node off, removes the archives and the registry's files, as if the site had gone offline.
    pub fn remove_sources(lab: &Lab) -> Result<()> {
        lab.on_disk(&format!("rm -rf .{FOLDER}/*.tar .{FOLDER}/v2")).map(drop)
    }

    /// Fails unless `pod` sees the files that `lab image` put in the image. A pod can start without
    /// an error even if they are empty.
    pub fn check(&self, namespace: &Namespace<'_>, pod: &str) -> Result<()> {
        let found = namespace.exec(pod, "cat /files/*")?;
        let expected = (1..=100).map(|number| format!("{} {number:03}", self.name));
        ensure!(
            found.lines().eq(expected),
            "{pod} finds {} of its 100 lines",
            found.lines().count()
        );
        Ok(())
    }
}
