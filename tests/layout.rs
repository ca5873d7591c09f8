//! Holds the source to the layout in `docs/architecture.md`. Cargo enforces the arrows between the crates, and these
//! tests enforce the arrows within a crate.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::process::Command;

use syn::visit::{self, Visit};
use syn::{Item, UseTree};

const CRATES: [&str; 9] = ["contract", "executor", "core", "engine", "edges", "client", "daemons", "import", "cli"];

/// The modules of its own crate that a module may import. A module that is not listed may import any of them.
const ARROWS: [(&str, &str, &[&str]); 13] = [
    ("core", "api", &[]),
    ("core", "model", &["api"]),
    ("core", "plan", &["api", "model"]),
    ("core", "inspect", &["api", "model"]),
    ("core", "saving", &["api", "model"]),
    ("core", "engine_io", &["api", "model"]),
    ("edges", "kubernetes", &["throttle"]),
    ("edges", "mesos", &["throttle"]),
    ("edges", "registry", &["fair_semaphore"]),
    ("edges", "store", &["clock"]),
    ("daemons", "controller", &[]),
    ("daemons", "server", &[]),
    ("import", "manifest", &[]),
];

/// The only modules of the engine that its parts may import.
const SHARED_BY_PARTS: [&str; 4] = ["config", "interface", "readiness", "tenants"];

/// A module's path from `src`, so its first segment is the folder of its crate.
type Module = Vec<String>;

/// Every module's items, without its tests.
struct Source(BTreeMap<Module, Vec<Item>>);

impl Source {
    fn of_workspace() -> Self {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
        Self::parse(&|module| {
            let path = folder.join(module.join("/"));
            let root = if module[0] == "executor" { "main" } else { "lib" };
            let path = if module.len() == 1 { path.join(root) } else { path };
            std::fs::read_to_string(path.with_extension("rs")).or(std::fs::read_to_string(path.join("mod.rs"))).unwrap()
        })
    }

    fn parse(read: &dyn Fn(&Module) -> String) -> Self {
        let mut modules = BTreeMap::new();
        let mut unread: Vec<Module> = CRATES.iter().map(|name| vec![name.to_string()]).collect();
        while let Some(module) = unread.pop() {
            let mut items = syn::parse_file(&read(&module)).unwrap().items;
            items.retain(
                |item| !matches!(item, Item::Mod(child) if child.attrs.iter().any(|it| it.path().is_ident("cfg"))),
            );
            for item in &items {
                if let Item::Mod(child @ syn::ItemMod { content: None, .. }) = item {
                    unread.push([module.clone(), vec![child.ident.to_string()]].concat());
                }
            }
            modules.insert(module, items);
        }
        Self(modules)
    }

    /// Each pair is a module and another that it refers to.
    fn imports(&self) -> BTreeSet<(Module, Module)> {
        let mut imports = BTreeSet::new();
        for (module, items) in &self.0 {
            let mut paths = Paths::default();
            for item in items {
                paths.visit_item(item);
            }
            for target in paths.0.iter().filter_map(|path| self.resolve(module, path)) {
                if target != *module {
                    imports.insert((module.clone(), target));
                }
            }
        }
        imports
    }

    /// The module that defines what a path names, if that is in the same crate.
    fn resolve(&self, from: &Module, path: &[String]) -> Option<Module> {
        let mut module = from.clone();
        for (position, segment) in path.iter().enumerate() {
            let child = [module.clone(), vec![segment.clone()]].concat();
            match segment.as_str() {
                "crate" => module.truncate(1),
                "super" => drop(module.pop()),
                "self" => {}
                _ if self.0.contains_key(&child) => module = child,
                _ if position == 0 => return None,
                // A module that passes a name on from one of its files does not count as its source.
                name => {
                    let mut below = self.0.iter().filter(|(other, _)| other.starts_with(&module));
                    let definer = below.find(|(_, items)| items.iter().any(|item| defines(item, name)));
                    let is_passed_on = |other: &&Module| other.starts_with(&module) && other.last() == Some(segment);
                    let source = definer.map(|(definer, _)| definer).or(self.0.keys().find(is_passed_on));
                    return Some(source.unwrap_or(&module).clone());
                }
            }
        }
        Some(module)
    }

    fn faults(&self) -> Vec<String> {
        let imports = self.imports();
        let mut faults = Vec::new();
        for (from, to) in &imports {
            if !is_allowed(from, to) {
                faults.push(format!("{} must not import {}", from.join("::"), to.join("::")));
            }
        }
        // To its siblings, a folder is one module.
        let mut edges = BTreeSet::new();
        for (from, to) in &imports {
            let shared = from.iter().zip(to).take_while(|(left, right)| left == right).count();
            let node = |module: &Module| match module.get(..=shared) {
                Some(sibling) => sibling.join("::"),
                None => format!("{}'s own file", module.join("::")),
            };
            edges.insert((node(from), node(to)));
        }
        for (from, to) in edges_on_cycles(edges) {
            faults.push(format!("{from} imports {to} in a cycle"));
        }
        faults
    }
}

fn defines(item: &Item, name: &str) -> bool {
    match item {
        Item::Const(item) => item.ident == name,
        Item::Enum(item) => item.ident == name,
        Item::Fn(item) => item.sig.ident == name,
        // The types of ids are defined by a macro.
        Item::Macro(item) => item.mac.tokens.clone().into_iter().any(|token| token.to_string() == name),
        Item::Struct(item) => item.ident == name,
        Item::Trait(item) => item.ident == name,
        Item::Type(item) => item.ident == name,
        _ => false,
    }
}

fn is_allowed(from: &[String], to: &[String]) -> bool {
    match (from, to) {
        ([_crate_root], _) => true,
        // The forecast is no part of a running engine. It joins the jobs' rules to a scheduler of its own.
        ([engine, forecast, ..], [_, _, ..]) if engine == "engine" && forecast == "forecast" => true,
        ([engine, part, ..], [_, rest @ ..]) if engine == "engine" => {
            rest.first().is_some_and(|other| other == part || SHARED_BY_PARTS.contains(&other.as_str()))
        }
        ([own_crate, module, ..], [_, rest @ ..]) => {
            match ARROWS.iter().find(|(listed_crate, listed, _)| listed_crate == own_crate && listed == module) {
                Some((.., allowed)) => {
                    rest.first().is_some_and(|other| other == module || allowed.contains(&other.as_str()))
                }
                None => true,
            }
        }
        _ => unreachable!("every module is in a crate"),
    }
}

/// Drops edges that lead nowhere or come from nowhere, until only cycles and what joins them are left.
fn edges_on_cycles(mut edges: BTreeSet<(String, String)>) -> BTreeSet<(String, String)> {
    loop {
        let (sources, targets): (BTreeSet<String>, BTreeSet<String>) = edges.iter().cloned().unzip();
        let before = edges.len();
        edges.retain(|(from, to)| sources.contains(to) && targets.contains(from));
        if edges.len() == before {
            return edges;
        }
    }
}

/// Collects the paths in `use` lines and in code.
#[derive(Default)]
struct Paths(Vec<Vec<String>>);

impl Paths {
    fn add_tree(&mut self, prefix: Vec<String>, tree: &UseTree) {
        let with = |name: &syn::Ident| [prefix.clone(), vec![name.to_string()]].concat();
        match tree {
            UseTree::Path(path) => self.add_tree(with(&path.ident), &path.tree),
            UseTree::Name(name) => self.0.push(with(&name.ident)),
            UseTree::Rename(rename) => self.0.push(with(&rename.ident)),
            UseTree::Glob(_) => self.0.push(prefix),
            UseTree::Group(group) => group.items.iter().for_each(|item| self.add_tree(prefix.clone(), item)),
        }
    }
}

impl Visit<'_> for Paths {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.add_tree(Vec::new(), &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.segments.len() > 1 {
            self.0.push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        }
        visit::visit_path(self, path);
    }
}

#[test]
fn imports_follow_the_arrows_and_form_no_cycle() {
    let source = Source::of_workspace();
    assert!(source.imports().len() > 100, "the imports were not found");
    assert_eq!(source.faults(), Vec::<String>::new());
}

#[test]
fn each_kind_of_wrong_import_is_found() {
    for (file, code, fault) in [
        ("core/model", "use crate::plan::Plan;", "core::model must not import core::plan"),
        ("core/model", "fn f() { crate::plan::policy::g() }", "core::model must not import core::plan::policy"),
        ("engine/scheduler", "use super::{config, jobs::Job};", "engine::scheduler must not import engine::jobs"),
        ("engine/jobs", "use super::Engine;", "engine::jobs must not import engine"),
        ("engine/interface", "use super::config::Config;", "engine::interface imports engine::config in a cycle"),
    ] {
        let source = Source::parse(&|module| match module.join("/").as_str() {
            name if name == file => code.into(),
            "core" => "mod model; mod plan;".into(),
            "core/plan" => "mod policy; struct Plan;".into(),
            "engine" => "mod config; mod interface; mod jobs; mod scheduler; struct Engine;".into(),
            "engine/config" => "use super::interface;".into(),
            _ => String::new(),
        });
        assert!(source.faults().contains(&fault.into()), "{code} gave {:?}", source.faults());
    }
}

#[test]
fn the_engine_and_a_job_keep_their_fields_and_methods_in_one_file() {
    let source = Source::of_workspace();
    for (name, home) in [("Engine", "engine"), ("Job", "engine::jobs::job")] {
        let mut files = BTreeSet::new();
        for (module, items) in source.0.iter().filter(|(module, _)| module.first().is_some_and(|top| top == "engine")) {
            for item in items {
                match item {
                    Item::Struct(definition) if definition.ident == name => {
                        let is_private = |field: &syn::Field| matches!(field.vis, syn::Visibility::Inherited);
                        assert!(definition.fields.iter().all(is_private), "{name} has a public field");
                    }
                    Item::Impl(block) if matches!(&*block.self_ty, syn::Type::Path(of) if of.path.is_ident(name)) => {
                        files.insert(module.join("::"));
                    }
                    _ => {}
                }
            }
        }
        assert_eq!(Vec::from_iter(files), [home]);
    }
}

/// Every package that is compiled into a crate, without those that only its tests need.
fn dependencies_of(name: &str) -> BTreeSet<String> {
    let mut tree = Command::new(env!("CARGO"));
    tree.args(["tree", "--offline", "--edges=normal", "--prefix=none", "--package", &format!("gpujob-{name}")]);
    let tree = testbed::run(tree.current_dir(env!("CARGO_MANIFEST_DIR")), "").unwrap();
    tree.lines().filter_map(|line| line.split(' ').next()).map(Into::into).collect()
}

#[test]
fn the_crates_that_decide_cannot_import_a_client_and_the_edges_cannot_import_the_engine() {
    const CLIENTS: [&str; 5] = ["tokio", "hyper", "reqwest", "kube-client", "gpujob-edges"];
    for name in ["core", "engine", "import"] {
        let dependencies = dependencies_of(name);
        assert_eq!(CLIENTS.iter().find(|client| dependencies.contains(**client)), None, "in {name}");
    }
    let edges = dependencies_of("edges");
    assert!(CLIENTS.iter().all(|client| edges.contains(*client)));
    assert!(!edges.contains("gpujob-engine"));
}

/// Cargo allows or refuses a whole crate, so this test limits the parts of a crate that another crate may use.
#[test]
fn a_crate_uses_only_the_listed_parts_of_another() {
    let source = Source::of_workspace();
    for (user, used, allowed) in [
        ("edges", "gpujob_core", ["api", "model", "engine_io"]),
        ("client", "gpujob_engine", ["config", "forecast", "preview"]),
        ("cli", "gpujob_engine", ["config", "forecast", "preview"]),
    ] {
        let mut paths = Paths::default();
        for (_, items) in source.0.iter().filter(|(module, _)| module[0] == user) {
            items.iter().for_each(|item| paths.visit_item(item));
        }
        paths.0.retain(|path| path[0] == used);
        assert!(!paths.0.is_empty(), "{user} does not use {used}");
        for path in paths.0 {
            let is_allowed = path.get(1).is_some_and(|part| allowed.contains(&part.as_str()));
            assert!(is_allowed, "{user} must not import {}", path.join("::"));
        }
    }
}
