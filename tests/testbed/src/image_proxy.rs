//! `gpujob server` as an image proxy, and a controller that sends agents to it.

use std::process::Command;

use crate::{Controller, Server, Testbed, free_port, run, tool};

pub struct ImageProxy {
    pub server: Server,
    pub address: String,
    /// The file with the certificate that agents and the controller must trust, if the proxy has TLS.
    certificate: Option<String>,
    url: String,
}

impl ImageProxy {
    /// What an isolating agent needs. Its `--docker_registry` is otherwise a folder, and it then reaches no registry.
    pub fn agent_flags(&self) -> Vec<(&str, &str)> {
        let trust = self.certificate.as_deref().map(|file| ("CURL_CA_BUNDLE", file));
        [("MESOS_DOCKER_REGISTRY", self.url.as_str())].into_iter().chain(trust).collect()
    }
}

impl Testbed {
    /// A proxy without TLS. `allowed` are the values of `--allow-registry`.
    pub fn image_proxy(&self, allowed: &[String]) -> ImageProxy {
        self.start_image_proxy(format!("127.0.0.1:{}", free_port()), allowed, &[])
    }

    /// Mesos uses TLS for every loopback address but 127.0.0.1.
    pub fn image_proxy_with_tls(&self, allowed: &[String], flags: &[&str]) -> ImageProxy {
        let request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 -subj /CN=proxy \
                       -addext subjectAltName=IP:127.0.0.2 -keyout proxy.key -out proxy.crt";
        run(Command::new(tool("openssl")).args(request.split(' ')).current_dir(&self.dir.path), "").unwrap();
        let [certificate, key] = ["proxy.crt", "proxy.key"].map(|name| self.dir.path.join(name).display().to_string());
        let flags = [&["--registry-cert-file", &certificate, "--registry-key-file", &key], flags].concat();
        let proxy = self.start_image_proxy(format!("127.0.0.2:{}", free_port()), allowed, &flags);
        ImageProxy { certificate: Some(certificate), url: format!("https://{}", proxy.address), ..proxy }
    }

    fn start_image_proxy(&self, address: String, allowed: &[String], flags: &[&str]) -> ImageProxy {
        let own = ["--registry-address", &address, "--allow-registry", &allowed.join(",")];
        ImageProxy {
            server: Server::start(self, &[&own, flags].concat()),
            url: format!("http://{address}"),
            address,
            certificate: None,
        }
    }

    pub fn controller_with_image_proxy(&self, proxy: &ImageProxy, flags: &[&str]) -> Controller {
        let mut own = vec!["--image-proxy", &proxy.address];
        if let Some(certificate) = &proxy.certificate {
            own.extend(["--image-proxy-ca-file", certificate]);
        }
        self.controller(&[&own, flags].concat())
    }
}
