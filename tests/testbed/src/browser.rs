//! Headless Chromium, driven over the WebDriver protocol.

use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};

use crate::kube::loopback_client;
use crate::{Daemon, Workdir, eventually, free_port, has};

/// WebDriver names an element under this key.
const ELEMENT: &str = "element-6066-11e4-a52e-4f735466cecf";
pub const TAB: &str = "\u{e004}";
pub const ENTER: &str = "\u{e007}";

pub struct Browser {
    pub downloads: PathBuf,
    session: String,
    client: ureq::Agent,
    _driver: Daemon,
}

impl Browser {
    pub fn is_installed() -> bool {
        has(Command::new("chromedriver").arg("--version").output().is_ok(), "chromium and chromedriver")
    }

    pub fn start(dir: &Workdir) -> Self {
        let port = free_port();
        let home = PathBuf::from(dir.open_folder("browser"));
        let mut command = Command::new("chromedriver");
        command.arg(format!("--port={port}")).env("HOME", &home).env("TMPDIR", &home);
        let driver = dir.daemon("chromedriver", command);
        let mut arguments = vec![
            "--headless",
            "--window-size=1280,900",
            "--disable-gpu",
            "--disable-component-update",
            "--no-proxy-server",
            // It would otherwise call its maker.
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        ];
        if nix::unistd::geteuid().is_root() {
            arguments.push("--no-sandbox");
        }
        let downloads = home.join("downloads");
        let options = json!({"args": arguments, "prefs": {"download.default_directory": downloads}});
        let session = format!("http://127.0.0.1:{port}/session");
        let mut browser = Self { downloads, session, client: loopback_client(), _driver: driver };
        let wanted = json!({"capabilities": {"alwaysMatch": {"goog:chromeOptions": options}}});
        let started = eventually("the browser", || browser.call("", wanted.clone()));
        browser.session += &format!("/{}", started["sessionId"].as_str().unwrap());
        browser
    }

    fn call(&self, path: &str, body: Value) -> Result<Value, String> {
        let sent = self.client.post(format!("{}{path}", self.session)).send(body.to_string());
        let mut response = sent.map_err(|error| error.to_string())?;
        let mut answer: Value = serde_json::from_slice(&response.body_mut().read_to_vec().unwrap()).unwrap();
        let value = answer["value"].take();
        if response.status().is_success() { Ok(value) } else { Err(value["error"].to_string()) }
    }

    #[track_caller]
    pub fn open(&self, url: &str) {
        self.call("/url", json!({"url": url})).unwrap();
    }

    #[track_caller]
    pub fn reload(&self) {
        self.call("/refresh", json!({})).unwrap();
    }

    /// The value of a JavaScript expression.
    #[track_caller]
    pub fn evaluate(&self, expression: &str) -> Value {
        self.call("/execute/sync", json!({"script": format!("return {expression}"), "args": []})).unwrap()
    }

    /// All the text that is drawn within the first element that matches a CSS selector.
    pub fn text(&self, selector: &str) -> String {
        let text = self.evaluate(&format!("document.querySelector({})?.innerText", json!(selector)));
        text.as_str().unwrap_or_default().into()
    }

    #[track_caller]
    pub fn await_text(&self, selector: &str, part: &str) -> String {
        eventually(part, || {
            let text = self.text(selector);
            // Times on the page keep changing, and must not count as progress.
            let without_digits = || self.text("body").replace(|character: char| character.is_ascii_digit(), "");
            if text.contains(part) { Ok(text) } else { Err(without_digits()) }
        })
    }

    /// Waits for a link or a button with exactly this text, and clicks it with the mouse.
    #[track_caller]
    pub fn click(&self, text: &str) {
        let query = json!({"using": "xpath", "value": format!("(//a | //button)[text() = '{text}']")});
        eventually(text, || {
            let element = self.call("/element", query.clone())?;
            self.call(&format!("/element/{}/click", element[ELEMENT].as_str().unwrap()), json!({}))
        });
    }

    /// Presses a key for each character.
    #[track_caller]
    pub fn press(&self, keys: &str) {
        let stroke = |key: char| ["keyDown", "keyUp"].map(|kind| json!({"type": kind, "value": key.to_string()}));
        let strokes: Vec<Value> = keys.chars().flat_map(stroke).collect();
        self.call("/actions", json!({"actions": [{"type": "key", "id": "keys", "actions": strokes}]})).unwrap();
    }

    /// Makes the screen as wide as a phone's.
    pub fn narrow(&self) {
        let screen = json!({"width": 375, "height": 700, "deviceScaleFactor": 1, "mobile": false});
        self.call("/goog/cdp/execute", json!({"cmd": "Emulation.setDeviceMetricsOverride", "params": screen})).unwrap();
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        self.client.delete(&self.session).call().ok();
    }
}
