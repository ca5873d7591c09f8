//! Issues the server's own certificate, and has the API server trust it.
//!
//! The chart cannot issue it, because `helm template` sees no cluster and would render a new certificate each time.

use std::collections::BTreeMap;
use std::fs::OpenOptions;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::kube_aggregator::pkg::apis::apiregistration::v1::APIService;
use kube::api::{Patch, PatchParams, PostParams};
use kube::{Api, Client};
use openssl::asn1::Asn1Time;
use openssl::bn::BigNum;
use openssl::ec::{EcGroup, EcKey};
use openssl::error::ErrorStack;
use openssl::hash::MessageDigest;
use openssl::nid::Nid;
use openssl::pkey::PKey;
use openssl::x509::extension::SubjectAlternativeName;
use openssl::x509::{X509, X509Name};
use serde_json::json;
use tokio::time::{sleep, timeout};

use gpujob_client::access::protocol::GROUP;

const CERTIFICATE: &str = "tls.crt";
const KEY: &str = "tls.key";
const LIFETIME_DAYS: u32 = 3650;
/// The certificate is valid from this long ago, since the API server's clock may be behind.
const BACKDATING: SignedDuration = SignedDuration::from_hours(24);
const CHECK_PERIOD: Duration = Duration::from_secs(10);
const RETRY_PAUSE: Duration = Duration::from_secs(2);
const TIMEOUT: Duration = Duration::from_secs(30);

pub struct Issuer {
    pub client: Client,
    /// The Secret through which all replicas share one certificate. It is in the namespace of the server's Service.
    pub secret_name: String,
    pub certificate_file: PathBuf,
    pub key_file: PathBuf,
}

impl Issuer {
    /// Returns once the files hold a certificate that the API server trusts.
    pub async fn install(&self) {
        while let Err(error) = timeout(TIMEOUT, self.try_install()).await.unwrap_or_else(|late| Err(late.into())) {
            tracing::warn!("--tls-secret: {error:#}");
            sleep(RETRY_PAUSE).await;
        }
    }

    /// Never returns. Repeats `install`, because a tool that reapplies the APIService can remove its `caBundle`.
    pub async fn keep_installed(&self) {
        loop {
            sleep(CHECK_PERIOD).await;
            self.install().await;
        }
    }

    async fn try_install(&self) -> anyhow::Result<()> {
        let name = format!("v1.{GROUP}");
        let api_services = Api::<APIService>::all(self.client.clone());
        let api_service = api_services.get(&name).await.with_context(|| format!("cannot read APIService {name}"))?;
        let spec = api_service.spec.unwrap_or_default();
        let service = spec.service.unwrap_or_default();
        let (service_name, namespace) = service.name.zip(service.namespace).context("the APIService has no Service")?;

        let data = self.read_or_issue(&namespace, &format!("{service_name}.{namespace}.svc")).await?;
        let (certificate, key) =
            data.get(CERTIFICATE).zip(data.get(KEY)).context("the Secret lacks its certificate")?;
        write_private(&self.certificate_file, &certificate.0)?;
        write_private(&self.key_file, &key.0)?;
        if spec.ca_bundle.as_ref() != Some(certificate) {
            let patch = Patch::Merge(json!({"spec": {"caBundle": certificate}}));
            let patched = api_services.patch(&name, &PatchParams::default(), &patch).await;
            patched.with_context(|| format!("cannot set the caBundle of APIService {name}"))?;
        }
        Ok(())
    }

    /// If another replica stores a certificate first, this fails, and the next try reads that replica's certificate.
    async fn read_or_issue(&self, namespace: &str, host: &str) -> anyhow::Result<BTreeMap<String, ByteString>> {
        let name = &self.secret_name;
        let secrets = Api::<Secret>::namespaced(self.client.clone(), namespace);
        let mut secret = secrets.get(name).await.with_context(|| format!("cannot read Secret {namespace}/{name}"))?;
        if secret.data.as_ref().is_none_or(BTreeMap::is_empty) {
            secret.data = Some(issue(host)?);
            let written = secrets.replace(name, &PostParams::default(), &secret).await;
            secret = written.with_context(|| format!("cannot write Secret {namespace}/{name}"))?;
        }
        Ok(secret.data.unwrap_or_default())
    }
}

/// Returns a self-signed certificate and its key.
fn issue(host: &str) -> Result<BTreeMap<String, ByteString>, ErrorStack> {
    let curve = EcGroup::from_curve_name(Nid::X9_62_PRIME256V1)?;
    let key = PKey::from_ec_key(EcKey::generate(&curve)?)?;
    let mut subject = X509Name::builder()?;
    subject.append_entry_by_nid(Nid::COMMONNAME, GROUP)?;
    let subject = subject.build();
    let serial_number = BigNum::from_u32(fastrand::u32(1..))?.to_asn1_integer()?;
    let not_before = Asn1Time::from_unix((Timestamp::now() - BACKDATING).as_second())?;
    let not_after = Asn1Time::days_from_now(LIFETIME_DAYS)?;

    let mut certificate = X509::builder()?;
    // X.509 counts its versions from 0.
    certificate.set_version(2)?;
    certificate.set_serial_number(&serial_number)?;
    certificate.set_subject_name(&subject)?;
    certificate.set_issuer_name(&subject)?;
    certificate.set_not_before(&not_before)?;
    certificate.set_not_after(&not_after)?;
    certificate.set_pubkey(&key)?;
    let hosts = SubjectAlternativeName::new().dns(host).build(&certificate.x509v3_context(None, None))?;
    certificate.append_extension(hosts)?;
    certificate.sign(&key, MessageDigest::sha256())?;
    Ok(BTreeMap::from([
        (CERTIFICATE.into(), ByteString(certificate.build().to_pem()?)),
        (KEY.into(), ByteString(key.private_key_to_pem_pkcs8()?)),
    ]))
}

fn write_private(path: &Path, content: &[u8]) -> anyhow::Result<()> {
    let opened = OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(path);
    opened.and_then(|mut file| file.write_all(content)).with_context(|| format!("cannot write {}", path.display()))
}
