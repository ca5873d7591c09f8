//! Gives an image the form that Mesos reads, and the marks that make Mesos add the GPU driver.

use std::str::FromStr;

use bytes::Bytes;
use oci_client::manifest::{
    IMAGE_DOCKER_CONFIG_MEDIA_TYPE, IMAGE_DOCKER_LAYER_GZIP_MEDIA_TYPE, IMAGE_DOCKER_LAYER_TAR_MEDIA_TYPE,
    IMAGE_MANIFEST_MEDIA_TYPE, OciDescriptor, OciImageIndex, OciImageManifest, OciManifest,
};
use serde_json::{Map, Value, json};

use super::failure::Failure;
use super::failure::FailureKind::{Missing, Unusable};
use super::layer::{Layer, digest_of};
use gpujob_core::model::gpu::DRIVER_LIBRARIES;
use gpujob_core::model::image::is_digest;

/// Mesos mounts the driver into an image with this label, unless the image's `NVIDIA_VISIBLE_DEVICES` says not to.
const DRIVER_LABEL: &str = "com.nvidia.volumes.needed";
const REFUSALS_OF_DRIVER: [&str; 2] = ["NVIDIA_VISIBLE_DEVICES=", "NVIDIA_VISIBLE_DEVICES=void"];
/// Docker's default. Mesos would give a marked image without a `PATH` only the driver's folder.
const DEFAULT_PATH: &str = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// The agents' platform. Its system is always Linux.
#[derive(Clone, Debug)]
pub struct Platform {
    architecture: String,
}

/// The platform of this program.
impl Default for Platform {
    fn default() -> Self {
        let architecture = match std::env::consts::ARCH {
            "x86_64" => "amd64",
            "aarch64" => "arm64",
            "powerpc64" => "ppc64le",
            other => other,
        };
        Self { architecture: architecture.into() }
    }
}

impl FromStr for Platform {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.strip_prefix("linux/") {
            Some(name) if !name.is_empty() && !name.contains('/') => Ok(Self { architecture: name.into() }),
            _ => Err("must be linux/ARCHITECTURE, such as linux/arm64"),
        }
    }
}

impl Platform {
    /// Returns the digest of this platform's entry. An attestation's platform is `unknown`, so none is ever chosen. Of
    /// several variants the lowest wins, since every processor runs that one.
    pub(super) fn choose(&self, index: &OciImageIndex) -> Result<String, Failure> {
        let matching = index.manifests.iter().filter(|entry| match &entry.platform {
            Some(platform) => {
                platform.os.to_string() == "linux" && platform.architecture.to_string() == self.architecture
            }
            // An entry may leave its platform to the image's configuration, which `Image::new` checks.
            None => entry.artifact_type.is_none(),
        });
        let best = matching.min_by_key(|entry| {
            (entry.platform.is_none(), entry.platform.as_ref().and_then(|platform| platform.variant.as_ref()))
        });
        checked_digest(&best.ok_or_else(|| self.lacking())?.digest)
    }

    fn lacking(&self) -> Failure {
        Missing.because(format!("it is not built for the agents' platform; build it for linux/{}", self.architecture))
    }
}

/// Schema 1 is refused, because its layers have ids that are not their hashes.
pub fn parse_manifest(body: &[u8]) -> Result<OciManifest, Failure> {
    serde_json::from_slice(body).map_err(|_| {
        Unusable.because("its manifest is neither OCI nor Docker's schema 2; push it again with a current tool")
    })
}

pub fn checked_digest(digest: &str) -> Result<String, Failure> {
    if is_digest(digest) { Ok(digest.into()) } else { Err(Unusable.because("it has a digest that is not SHA-256")) }
}

/// An image as the proxy serves it. The same input gives the same bytes, so replicas agree.
pub struct Image {
    pub manifest: Bytes,
    pub manifest_digest: String,
    pub config: Bytes,
    pub config_digest: String,
    pub layers: Vec<Layer>,
}

impl Image {
    /// The manifest is written afresh, so a layer's foreign `urls` reach no agent.
    pub fn new(manifest: &OciImageManifest, config: &[u8], platform: &Platform) -> Result<Self, Failure> {
        let mut config: Map<String, Value> = serde_json::from_slice(config).unwrap_or_default();
        let diff_ids = config.get("rootfs").and_then(|rootfs| rootfs["diff_ids"].as_array());
        let Some(diff_ids) = diff_ids.filter(|ids| !ids.is_empty() && ids.len() == manifest.layers.len()) else {
            return Err(Unusable.because("it is no container image: its configuration does not list its layers"));
        };
        let differs =
            |key, own: &str| config.get(key).and_then(Value::as_str).is_some_and(|it| !it.is_empty() && it != own);
        if differs("os", "linux") || differs("architecture", &platform.architecture) {
            return Err(platform.lacking());
        }
        let mut layers = Vec::new();
        let mut entries = Vec::new();
        for (descriptor, diff_id) in manifest.layers.iter().zip(diff_ids) {
            let layer = layer_of(descriptor, diff_id)?;
            let is_gzip = descriptor.media_type.ends_with("gzip");
            let media_type =
                if is_gzip { IMAGE_DOCKER_LAYER_GZIP_MEDIA_TYPE } else { IMAGE_DOCKER_LAYER_TAR_MEDIA_TYPE };
            // The size of a decompressed layer is not known in advance. Mesos reads no size.
            let size = if layer.decompressed_digest.is_some() { 0 } else { layer.size };
            entries.push(json!({"mediaType": media_type, "size": size, "digest": layer.served_digest()}));
            layers.push(layer);
        }
        mark_for_driver(object_at(&mut config, "config"));
        let config = Bytes::from(Value::Object(config).to_string());
        let config_digest = digest_of(&config);
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": IMAGE_MANIFEST_MEDIA_TYPE,
            "config": {"mediaType": IMAGE_DOCKER_CONFIG_MEDIA_TYPE, "size": config.len(), "digest": config_digest},
            "layers": entries,
        });
        let manifest = Bytes::from(manifest.to_string());
        Ok(Self { manifest_digest: digest_of(&manifest), manifest, config, config_digest, layers })
    }
}

fn layer_of(descriptor: &OciDescriptor, diff_id: &Value) -> Result<Layer, Failure> {
    let media_type = &descriptor.media_type;
    let decompressed_digest = match media_type.rsplit_once(".tar").map(|(_, compression)| compression) {
        Some("" | "+gzip" | ".gzip") => None,
        Some("+zstd" | ".zstd") => Some(checked_digest(diff_id.as_str().unwrap_or_default())?),
        _ => {
            return Err(
                Unusable.because(format!("it has a layer of the type {media_type:.100}, which agents cannot unpack"))
            );
        }
    };
    let size = descriptor.size.try_into().unwrap_or(0);
    Ok(Layer { digest: checked_digest(&descriptor.digest)?, size, decompressed_digest })
}

/// The driver's folders go first in `LD_LIBRARY_PATH`, since Mesos would otherwise put the image's `compat` folder
/// ahead of them.
fn mark_for_driver(settings: &mut Map<String, Value>) {
    object_at(settings, "Labels").insert(DRIVER_LABEL.into(), "nvidia_driver".into());
    let mut variables = Vec::new();
    let mut own_folders = "";
    for variable in settings.get("Env").and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str) {
        if let Some(folders) = variable.strip_prefix("LD_LIBRARY_PATH=") {
            own_folders = folders;
        } else if !REFUSALS_OF_DRIVER.contains(&variable) {
            variables.push(variable.to_owned());
        }
    }
    if !variables.iter().any(|variable| variable.starts_with("PATH=")) {
        variables.push(DEFAULT_PATH.into());
    }
    let others = own_folders.split(':').filter(|folder| !folder.is_empty() && !DRIVER_LIBRARIES.contains(folder));
    variables.push(format!("LD_LIBRARY_PATH={}", Vec::from_iter(DRIVER_LIBRARIES.into_iter().chain(others)).join(":")));
    settings.insert("Env".into(), variables.into());
}

/// Replaces whatever else is at `key` with an empty object.
fn object_at<'a>(parent: &'a mut Map<String, Value>, key: &str) -> &'a mut Map<String, Value> {
    let value = parent.entry(key).or_insert(Value::Null);
    loop {
        match value {
            Value::Object(object) => return object,
            _ => *value = json!({}),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ZSTD: &str = "application/vnd.oci.image.layer.v1.tar+zstd";

    fn digest(digit: &str) -> String {
        format!("sha256:{}", digit.repeat(64))
    }

    fn convert(layer: Value, config: Value) -> Result<Image, Failure> {
        let manifest =
            json!({"schemaVersion": 2, "config": {"mediaType": "", "digest": "", "size": 0}, "layers": [layer]});
        Image::new(
            &serde_json::from_value(manifest).unwrap(),
            config.to_string().as_bytes(),
            &"linux/amd64".parse().unwrap(),
        )
    }

    #[test]
    fn an_image_of_any_shape_is_marked_and_has_a_path_and_the_hosts_driver_first() {
        let layer = json!({"mediaType": ZSTD, "digest": digest("1"), "size": 9, "urls": ["https://other.example"]});
        let driver = "LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64";
        let variables = ["LD_LIBRARY_PATH=/compat::/usr/local/nvidia/lib", "NVIDIA_VISIBLE_DEVICES=void", "PATH=/a"];
        for (settings, expected) in [
            (json!(null), json!([DEFAULT_PATH, driver])),
            (json!({"Env": 1, "Labels": []}), json!([DEFAULT_PATH, driver])),
            (json!({"Env": variables, "Labels": null}), json!(["PATH=/a", format!("{driver}:/compat")])),
        ] {
            let image =
                convert(layer.clone(), json!({"config": settings, "rootfs": {"diff_ids": [digest("2")]}})).unwrap();
            let [manifest, config] =
                [&image.manifest, &image.config].map(|it| serde_json::from_slice::<Value>(it).unwrap());
            assert_eq!(config["config"], json!({"Env": expected, "Labels": {DRIVER_LABEL: "nvidia_driver"}}));
            assert_eq!(manifest["config"]["digest"], digest_of(&image.config));
            let served = json!({"mediaType": IMAGE_DOCKER_LAYER_TAR_MEDIA_TYPE, "size": 0, "digest": digest("2")});
            assert_eq!(manifest["layers"], json!([served]));
        }
    }

    #[test]
    fn what_an_agent_could_not_use_or_would_store_under_a_chosen_name_is_refused() {
        let good = digest("1");
        for (media_type, layer_digest, config, says) in [
            (ZSTD, "sha256:../../x", json!({"rootfs": {"diff_ids": [good]}}), "not SHA-256"),
            (ZSTD, &good, json!({"rootfs": {"diff_ids": ["sha256:../../x"]}}), "not SHA-256"),
            (ZSTD, &good, json!({"rootfs": {"diff_ids": []}}), "no container image"),
            (ZSTD, &good, json!([]), "no container image"),
            (ZSTD, &good, json!({"architecture": "arm64", "rootfs": {"diff_ids": [good]}}), "for linux/amd64"),
            ("a.tar+gzip+encrypted", &good, json!({"rootfs": {"diff_ids": [good]}}), "cannot unpack"),
        ] {
            let failure = convert(json!({"mediaType": media_type, "digest": layer_digest, "size": 1}), config).err();
            assert!(failure.as_ref().is_some_and(|it| it.message.contains(says)), "{says}: {failure:?}");
        }
        assert!(parse_manifest(br#"{"schemaVersion": 1, "fsLayers": [], "history": []}"#).is_err());
    }

    #[test]
    fn the_lowest_variant_of_the_agents_platform_is_chosen() {
        let entry = |digit, os, architecture, variant: Option<&str>| {
            let platform = json!({"os": os, "architecture": architecture, "variant": variant});
            json!({"mediaType": "", "size": 1, "digest": digest(digit), "platform": platform})
        };
        let index = json!({"schemaVersion": 2, "manifests": [
            entry("0", "unknown", "unknown", None), entry("1", "windows", "amd64", None),
            entry("2", "linux", "amd64", Some("v3")), entry("3", "linux", "amd64", None),
            entry("4", "linux", "arm64", Some("v8")),
        ]});
        let index = serde_json::from_value(index).unwrap();
        let chosen = ["amd64", "arm64", "s390x"].map(|it| Platform { architecture: it.into() }.choose(&index).ok());
        assert_eq!(chosen, [Some(digest("3")), Some(digest("4")), None]);
    }
}
