//! Identifies the caller from headers, which are trusted only with the API server's client certificate.

use std::collections::BTreeMap;
use std::sync::{Arc, PoisonError, RwLock};
use std::time::Duration;

use anyhow::{Context, ensure};
use http::HeaderMap;
use kube::Client;
use openssl::error::ErrorStack;
use openssl::nid::Nid;
use openssl::stack::Stack;
use openssl::x509::store::{X509Store, X509StoreBuilder};
use openssl::x509::verify::X509VerifyFlags;
use openssl::x509::{X509, X509PurposeId, X509StoreContext};
use percent_encoding::percent_decode_str;

use gpujob_client::access::{AccessError, ErrorKind};
use gpujob_edges::kubernetes::delegation;

const REFRESH_PERIOD: Duration = Duration::from_secs(60);
const RETRY_PERIOD: Duration = Duration::from_secs(2);

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Caller {
    pub user: String,
    pub uid: Option<String>,
    pub groups: Vec<String>,
    pub extra: BTreeMap<String, Vec<String>>,
}

/// Refuses every request until it has read the API server's settings.
#[derive(Default)]
pub struct Authenticator {
    trust: RwLock<Option<Arc<Trust>>>,
}

struct Trust {
    authorities: X509Store,
    /// As in Kubernetes, an empty list allows any name.
    allowed_names: Vec<String>,
    user_headers: Vec<String>,
    uid_headers: Vec<String>,
    group_headers: Vec<String>,
    extra_prefixes: Vec<String>,
}

impl Authenticator {
    /// Never returns. While the settings cannot be read, the last ones stay in force.
    pub async fn keep_up_to_date(&self, client: &Client) {
        loop {
            let settings = delegation::authentication_settings(client.clone()).await.map_err(anyhow::Error::from);
            let pause = match settings.and_then(|settings| Trust::new(&settings)) {
                Ok(trust) => {
                    *self.trust.write().unwrap_or_else(PoisonError::into_inner) = Some(Arc::new(trust));
                    REFRESH_PERIOD
                }
                Err(error) => {
                    tracing::warn!(
                        "cannot use the ConfigMap kube-system/extension-apiserver-authentication: {error:#}"
                    );
                    RETRY_PERIOD
                }
            };
            tokio::time::sleep(pause).await;
        }
    }

    pub fn check_ready(&self) -> Result<(), AccessError> {
        self.trust().map(drop)
    }

    fn trust(&self) -> Result<Arc<Trust>, AccessError> {
        let trust = self.trust.read().unwrap_or_else(PoisonError::into_inner).clone();
        trust.ok_or_else(|| ErrorKind::Outage.error("the gpujob server does not know yet whom to trust; see its log"))
    }

    pub fn caller(&self, certificates: &[X509], headers: &HeaderMap) -> Result<Caller, AccessError> {
        let trust = self.trust()?;
        if !trust.is_api_server(certificates).unwrap_or(false) {
            return Err(ErrorKind::Unauthenticated.error("requests are taken only from the Kubernetes API server"));
        }
        trust.caller_in(headers).ok_or_else(|| ErrorKind::Unauthenticated.error("the request names no user"))
    }
}

impl Trust {
    fn new(settings: &BTreeMap<String, String>) -> anyhow::Result<Self> {
        let pem = settings.get("requestheader-client-ca-file").map_or("", String::as_str);
        let certificates = X509::stack_from_pem(pem.as_bytes())?;
        ensure!(
            !certificates.is_empty(),
            "it names no authority; start kube-apiserver with the --requestheader-* flags"
        );
        let mut authorities = X509StoreBuilder::new()?;
        for certificate in certificates {
            authorities.add_cert(certificate)?;
        }
        authorities.set_purpose(X509PurposeId::SSL_CLIENT)?;
        // Accept any listed authority, even one that is not a root, as Kubernetes does.
        authorities.set_flags(X509VerifyFlags::PARTIAL_CHAIN)?;
        let list = |key: &str| match settings.get(key).filter(|json| !json.is_empty()) {
            Some(json) => {
                serde_json::from_str::<Option<Vec<String>>>(json).map(Option::unwrap_or_default).context(key.to_owned())
            }
            None => Ok(Vec::new()),
        };
        Ok(Self {
            authorities: authorities.build(),
            allowed_names: list("requestheader-allowed-names")?,
            user_headers: list("requestheader-username-headers")?,
            uid_headers: list("requestheader-uid-headers")?,
            group_headers: list("requestheader-group-headers")?,
            extra_prefixes: list("requestheader-extra-headers-prefix")?,
        })
    }

    fn is_api_server(&self, certificates: &[X509]) -> Result<bool, ErrorStack> {
        let Some((own, others)) = certificates.split_first() else { return Ok(false) };
        let mut chain = Stack::new()?;
        for certificate in others {
            chain.push(certificate.clone())?;
        }
        let is_signed =
            X509StoreContext::new()?.init(&self.authorities, own, &chain, |context| context.verify_cert())?;
        // Of several common names, Kubernetes takes the last.
        let name = own.subject_name().entries_by_nid(Nid::COMMONNAME).last().map(|entry| entry.data().as_slice());
        let has_allowed_name =
            self.allowed_names.is_empty() || self.allowed_names.iter().any(|allowed| Some(allowed.as_bytes()) == name);
        Ok(is_signed && has_allowed_name)
    }

    fn caller_in(&self, headers: &HeaderMap) -> Option<Caller> {
        let text = |value: &http::HeaderValue| String::from_utf8_lossy(value.as_bytes()).into_owned();
        let values = |names: &[String]| -> Vec<String> {
            names.iter().flat_map(|name| headers.get_all(name)).map(text).filter(|value| !value.is_empty()).collect()
        };
        let mut extra = BTreeMap::<String, Vec<String>>::new();
        for prefix in &self.extra_prefixes {
            for (name, value) in headers {
                if let Some(key) = name.as_str().strip_prefix(&prefix.to_lowercase()) {
                    extra.entry(percent_decode_str(key).decode_utf8_lossy().into()).or_default().push(text(value));
                }
            }
        }
        Some(Caller {
            user: values(&self.user_headers).into_iter().next()?,
            uid: values(&self.uid_headers).into_iter().next(),
            groups: values(&self.group_headers),
            extra,
        })
    }
}
