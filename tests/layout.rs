//! Holds the source to the layout in `docs/architecture.md`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use syn::visit::{self, Visit};
use syn::{Item, UseTree};

/// What each top-level module may import besides itself.
const ARROWS: [(&str, &[&str]); 16] = [
    ("api", &[]),
    ("model", &["api"]),
    ("plan", &["api", "model"]),
    ("inspect", &["api", "model"]),
    ("engine", &["api", "model", "plan", "inspect"]),
    ("clock", &["model"]),
    ("throttle", &[]),
    ("cluster", &["api", "model", "engine::io", "throttle"]),
    ("mesos", &["api", "model", "engine::io", "throttle"]),
    ("store", &["model"]),
    ("controller", &["api", "model", "engine", "cluster", "mesos", "store", "clock"]),
    ("access", &["api", "model", "inspect", "cluster", "mesos", "store", "clock"]),
    ("server", &["api", "model", "access", "cluster", "store", "clock"]),
    ("manifest", &["api", "model", "plan", "clock"]),
    ("import", &["api", "model", "plan", "manifest", "clock"]),
    (
        "cli",
        &[
            "api",
            "model",
            "plan",
            "inspect",
            "engine::config",
            "engine::forecast",
            "engine::jobs::preview",
            "controller",
            "server",
            "access",
            "store",
            "cluster",
            "mesos",
            "manifest",
            "import",
            "clock",
        ],
    ),
];

/// The only modules of the engine that its parts may import.
const SHARED_BY_PARTS: [&str; 5] = ["config", "interface", "io", "readiness", "tenants"];

/// A module's path from the crate's root.
type Module = Vec<String>;

/// Every module's items, without its tests.
struct Source(BTreeMap<Module, Vec<Item>>);

impl Source {
    fn of_crate() -> Self {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
        Self::parse(&|module| {
            let path = folder.join(if module.is_empty() { "lib".into() } else { module.join("/") });
            std::fs::read_to_string(path.with_extension("rs")).or(std::fs::read_to_string(path.join("mod.rs"))).unwrap()
        })
    }

    fn parse(read: &dyn Fn(&Module) -> String) -> Self {
        let mut modules = BTreeMap::new();
        let mut unread = vec![Module::new()];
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

    /// The module that defines what a path names, if that is in this crate.
    fn resolve(&self, from: &Module, path: &[String]) -> Option<Module> {
        let mut module = from.clone();
        for (position, segment) in path.iter().enumerate() {
            let child = [module.clone(), vec![segment.clone()]].concat();
            match segment.as_str() {
                "crate" => module.clear(),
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
        Item::Struct(item) => item.ident == name,
        Item::Trait(item) => item.ident == name,
        Item::Type(item) => item.ident == name,
        _ => false,
    }
}

fn is_allowed(from: &[String], to: &[String]) -> bool {
    match (from, to) {
        ([], _) => true,
        // It is no part of a running engine, and joins the jobs' rules to a scheduler of its own.
        ([engine, forecast], [also_engine, _, ..])
            if engine == "engine" && forecast == "forecast" && also_engine == "engine" =>
        {
            true
        }
        ([engine, part, ..], [also_engine, rest @ ..]) if engine == "engine" && also_engine == "engine" => {
            rest.first().is_some_and(|other| other == part || SHARED_BY_PARTS.contains(&other.as_str()))
        }
        ([top, ..], _) => {
            let (_, allowed) = ARROWS.iter().find(|(name, _)| name == top).expect("add the new module to ARROWS");
            let target = format!("{}::", to.join("::"));
            to.first() == Some(top) || allowed.iter().any(|module| target.starts_with(&format!("{module}::")))
        }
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
    let source = Source::of_crate();
    assert!(source.imports().len() > 100, "the imports were not found");
    assert_eq!(source.faults(), Vec::<String>::new());
}

#[test]
fn each_kind_of_wrong_import_is_found() {
    for (file, code, fault) in [
        ("model", "use crate::engine::Engine;", "model must not import engine"),
        ("model", "fn f() { crate::engine::io::g() }", "model must not import engine::io"),
        ("engine/scheduler", "use super::{io, jobs::Job};", "engine::scheduler must not import engine::jobs"),
        ("engine/jobs", "use super::Engine;", "engine::jobs must not import engine"),
        ("engine/io", "use super::config::Config;", "engine::io imports engine::config in a cycle"),
    ] {
        let source = Source::parse(&|module| match module.join("/").as_str() {
            name if name == file => code.into(),
            "" => "mod engine; mod model;".into(),
            "engine" => "mod config; mod io; mod jobs; mod scheduler; struct Engine;".into(),
            "engine/config" => "use super::io;".into(),
            _ => String::new(),
        });
        assert!(source.faults().contains(&fault.into()), "{code} gave {:?}", source.faults());
    }
}

#[test]
fn the_engine_and_a_job_keep_their_fields_and_methods_in_one_file() {
    let source = Source::of_crate();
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
