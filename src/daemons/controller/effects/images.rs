//! Asks the image proxy for an image's digest, with the step's own login.

use super::limiter::{Lane, RequestLimiter};
use crate::controller::context::Controller;
use gpujob_core::engine_io::{Input, ReferenceRead};
use gpujob_core::model::image::{DOCKER_CONFIG_KEY, Lookup};
use gpujob_core::model::references::{Contents, ReferenceKind};
use gpujob_edges::kubernetes::reads;

pub async fn look_up(controller: &Controller, limiter: &RequestLimiter, read: ReferenceRead) -> Option<Input> {
    let lookup = Lookup::from_reference_name(&read.name.1);
    let result = limiter.run_image_lookup(&read.namespace, resolve(controller, limiter, &read.namespace, lookup)).await;
    Some(Input::ReferenceRead { read, result })
}

/// Gives `None` if the `imagePullSecret` or its key does not exist. The step's own read of that Secret reports it.
async fn resolve(
    controller: &Controller,
    limiter: &RequestLimiter,
    namespace: &str,
    lookup: Lookup,
) -> Result<Option<Contents>, String> {
    let resolver = controller.image_resolver.as_ref().ok_or("the controller has no --image-proxy")?;
    let mut docker_config = None;
    if let Some(secret) = lookup.pull_secret {
        let name = (ReferenceKind::Secret, secret);
        let read = Box::pin(reads::reference(&controller.client, namespace, &name));
        let found = limiter.run(Lane::Check, namespace.into(), read).await;
        let found = found.map_err(|error| format!("its imagePullSecret cannot be read: {error}"))?;
        docker_config = found.and_then(|mut secret| secret.data.0.remove(DOCKER_CONFIG_KEY));
        if docker_config.is_none() {
            return Ok(None);
        }
    }
    Ok(Some(resolver.resolve(&lookup.image, docker_config.as_deref()).await?.into_contents()))
}
