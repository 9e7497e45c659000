//! TLS from PEM files.

use std::path::PathBuf;
use std::sync::Arc;

use tokio_rustls::rustls::crypto::{CryptoProvider, ring};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::sign::{CertifiedKey, SingleCertAndKey};
use tokio_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig};

use crate::error::{Error, Result};

#[derive(Clone, Debug)]
pub struct Files {
    pub cert: PathBuf,
    pub key: PathBuf,
    /// With this, a server demands a certificate.
    pub ca: Option<PathBuf>,
}

type Attempt<T> = std::result::Result<T, Box<dyn std::error::Error>>;

impl Files {
    pub fn server(&self, protocol: &str) -> Result<Arc<ServerConfig>> {
        self.explained(|| {
            let verifier = match self.ca {
                Some(_) => {
                    WebPkiClientVerifier::builder_with_provider(self.roots()?.into(), provider()).build()?
                }
                None => WebPkiClientVerifier::no_client_auth(),
            };
            let mut config = ServerConfig::builder_with_provider(provider())
                .with_safe_default_protocol_versions()?
                .with_client_cert_verifier(verifier)
                .with_cert_resolver(self.own()?);
            config.alpn_protocols = vec![protocol.into()];
            Ok(Arc::new(config))
        })
    }

    pub fn client(&self) -> Result<Arc<ClientConfig>> {
        self.explained(|| {
            let mut config = ClientConfig::builder_with_provider(provider())
                .with_safe_default_protocol_versions()?
                .with_root_certificates(self.roots()?)
                .with_client_cert_resolver(self.own()?);
            config.alpn_protocols = vec!["h2".into()];
            Ok(Arc::new(config))
        })
    }

    fn own(&self) -> Attempt<Arc<SingleCertAndKey>> {
        let chain = CertificateDer::pem_file_iter(&self.cert)?.collect::<std::result::Result<_, _>>()?;
        let key = ring::sign::any_supported_type(&PrivateKeyDer::from_pem_file(&self.key)?)?;
        Ok(Arc::new(CertifiedKey::new(chain, key).into()))
    }

    fn roots(&self) -> Attempt<RootCertStore> {
        let mut roots = RootCertStore::empty();
        for certificate in CertificateDer::pem_file_iter(self.ca.as_ref().ok_or("no authority is named")?)? {
            roots.add(certificate?)?;
        }
        Ok(roots)
    }

    fn explained<T>(&self, make: impl FnOnce() -> Attempt<T>) -> Result<T> {
        make().map_err(|error| Error::input(format!("Cannot use {} for TLS: {error}.", self.cert.display())))
    }
}

#[allow(deprecated, reason = "`ring` has no post-quantum algorithms, but it needs only a C compiler")]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(ring::default_provider())
}
