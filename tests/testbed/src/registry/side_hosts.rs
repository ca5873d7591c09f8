//! The other hosts that a public registry has: one that hands out tokens, and one that serves blobs.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::{Arc, Mutex};

use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use serde_json::{Value, json};

use super::{PASSWORD, USERNAME};
use crate::{Workdir, output, tool};

pub struct SideHost {
    pub address: String,
    heads: Arc<Mutex<Vec<String>>>,
}

impl SideHost {
    /// The heads of the requests that have come, in lower case.
    pub fn requests(&self) -> Vec<String> {
        self.heads.lock().unwrap().iter().map(|head| head.to_lowercase()).collect()
    }

    pub(super) fn for_files(folder: String) -> Self {
        Self::start(move |head| std::fs::read(format!("{folder}{}", head.split(' ').nth(1)?)).ok())
    }

    /// Also returns the settings that make a registry accept the tokens. A caller without a login gets a token that
    /// allows nothing, as on Docker Hub.
    pub(super) fn for_tokens(dir: &Workdir, repository: &str) -> (Self, Value) {
        let request = "req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=tokens -keyout key -out certificate";
        let folder = dir.open_folder(&format!("tokens-{:x}", fastrand::u32(..)));
        let openssl = |arguments: &str, input: &str| {
            output(Command::new(tool("openssl")).args(arguments.split(' ')).current_dir(&folder), input).stdout
        };
        openssl(request, "");
        let header =
            json!({"alg": "RS256", "x5c": [BASE64_STANDARD.encode(openssl("x509 -in certificate -outform der", ""))]});
        let [full, empty] =
            [json!([{"type": "repository", "name": repository, "actions": ["pull"]}]), json!([])].map(|access| {
                let claims = json!({"iss": "testbed", "aud": "registry", "exp": u32::MAX, "access": access});
                let signed = [&header, &claims].map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
                let signature = BASE64_URL_SAFE_NO_PAD.encode(openssl("dgst -sha256 -sign key", &signed));
                json!({"token": format!("{signed}.{signature}")}).to_string().into_bytes()
            });
        let login = format!("Basic {}", BASE64_STANDARD.encode(format!("{USERNAME}:{PASSWORD}")));
        let host = Self::start(move |head| Some(if head.contains(&login) { full.clone() } else { empty.clone() }));
        let settings = json!({
            "realm": format!("http://{}/token", host.address), "service": "registry", "issuer": "testbed",
            "rootcertbundle": format!("{folder}/certificate"),
        });
        (host, settings)
    }

    /// `answer` gives the body for a request's head, or `None` for 404.
    fn start(answer: impl Fn(&str) -> Option<Vec<u8>> + Send + Sync + 'static) -> Self {
        Self::scripted(move |head, connection| match answer(head) {
            Some(body) => reply(connection, "200 OK", &body),
            None => reply(connection, "404 Not Found", b""),
        })
    }

    /// `serve` answers a request's head, on a thread for each connection. It can play a registry too.
    pub fn scripted(serve: impl Fn(&str, &mut TcpStream) + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let host = Self { address: listener.local_addr().unwrap().to_string(), heads: Arc::default() };
        let (heads, serve) = (host.heads.clone(), Arc::new(serve));
        std::thread::spawn(move || {
            for mut connection in listener.incoming().flatten() {
                let (heads, serve) = (heads.clone(), serve.clone());
                std::thread::spawn(move || {
                    let lines = BufReader::new(&connection).lines().map_while(Result::ok);
                    let head = Vec::from_iter(lines.take_while(|line| !line.is_empty())).join("\n");
                    heads.lock().unwrap().push(head.clone());
                    serve(&head, &mut connection);
                });
            }
        });
        host
    }
}

/// `status` may be followed by lines with headers.
pub fn reply(connection: &mut TcpStream, status: &str, body: &[u8]) {
    let head = format!("HTTP/1.1 {status}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n", body.len());
    connection.write_all(&[head.as_bytes(), body].concat()).ok();
}
