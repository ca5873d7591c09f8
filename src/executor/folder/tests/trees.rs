//! Uploads and artifacts that are trees, from a ticket in a folder and from a bucket on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::AtomicBool;

use gpujob_contract::digest::ContentDigest;
use gpujob_contract::instructions::{GivenTree, Use};
use gpujob_contract::sandbox::ARTIFACT_MOUNT;
use gpujob_contract::tree::{Entry, Kind, Piece, Root, Shape, compare_paths};

use super::*;

impl Agent {
    fn ticket(&self) -> PathBuf {
        self.dir.path.join("store/hunter2")
    }

    fn keep(&self, bytes: &[u8]) -> GivenTree {
        let digest = ContentDigest::of(bytes);
        self.dir.write(&format!("store/hunter2/{}", digest.hex()), bytes);
        GivenTree { digest, ticket: Source::Path(self.ticket().display().to_string()) }
    }

    fn root_of(&self, shape: Shape, entries: &[Entry], contents: &[u8]) -> Root {
        let keep = |_, bytes: &[u8]| {
            self.keep(bytes);
            Ok(())
        };
        Root::build(shape, entries, contents, keep).unwrap()
    }

    /// A file that starts with `#!` is executable.
    fn tree(&self, shape: Shape, files: Files) -> GivenTree {
        let mut kinds = BTreeMap::new();
        let mut contents = BTreeMap::new();
        for (name, content) in files {
            kinds.extend(tree::parents(Path::new(name)).into_iter().map(|parent| (parent, Kind::Folder)));
            let kind = match content.strip_prefix("->") {
                Some(target) => Kind::Link { target: target.into() },
                None => {
                    contents.insert(Path::new(name), *content);
                    Kind::File { size: content.len() as u64, is_executable: content.starts_with("#!") }
                }
            };
            kinds.insert(Path::new(name), kind);
        }
        let entries = kinds.into_iter().map(|(path, kind)| Entry { path: path.to_str().unwrap().into(), kind });
        let contents = String::from_iter(contents.into_values());
        self.keep(&self.root_of(shape, &Vec::from_iter(entries), contents.as_bytes()).encode())
    }

    fn indexes(&self, trees: &[GivenTree]) -> GivenTree {
        let entry = |(index, tree): (usize, &GivenTree)| Entry {
            path: index.to_string().into(),
            kind: Kind::Tree(tree.digest),
        };
        let mut entries = Vec::from_iter(trees.iter().enumerate().map(entry));
        entries.sort_by(|one, other| compare_paths(&one.path, &other.path));
        self.keep(&self.root_of(Shape::Indexes, &entries, b"").encode())
    }

    /// Serves the ticket's folder as a bucket while `test` runs, and cuts every `cut_period`th answer short. `test` gets
    /// the ticket. Returns the number of connections.
    fn with_bucket(&self, cut_period: u32, test: impl FnOnce(Source)) -> u32 {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let names = tree::names_in(&self.ticket()).unwrap();
        let line = |name: &OsString| format!("{0} http://{address}/{0}?hunter2\n", name.display());
        self.dir.write("store/hunter2/list", String::from_iter(names.iter().map(line)));
        let (connections, answers, is_over) = (AtomicU32::new(0), AtomicU32::new(0), AtomicBool::new(false));
        let serve = |mut connection: &TcpStream| -> Option<()> {
            let mut lines = BufReader::new(connection).lines().map_while(Result::ok);
            loop {
                let name = lines.next()?.split(['/', '?']).nth(1)?.to_owned();
                let headers = Vec::from_iter(lines.by_ref().take_while(|line| !line.is_empty()));
                let range = headers.iter().find_map(|header| header.strip_prefix("range: bytes="));
                let start: usize = range.map_or(0, |range| range.trim_end_matches('-').parse().unwrap());
                let body = &fs::read(self.ticket().join(name)).unwrap()[start..];
                let head = format!(
                    "HTTP/1.1 206 X\r\ncontent-length: {}\r\ncontent-range: bytes {start}-\r\n\r\n",
                    body.len()
                );
                let is_cut = (answers.fetch_add(1, Ordering::Relaxed) + 1).is_multiple_of(cut_period);
                connection
                    .write_all(&[head.as_bytes(), if is_cut { &body[..body.len() / 2] } else { body }].concat())
                    .ok()?;
                if is_cut {
                    return None;
                }
            }
        };
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for connection in listener.incoming().take_while(|_| !is_over.load(Ordering::SeqCst)) {
                    connections.fetch_add(1, Ordering::Relaxed);
                    scope.spawn(|| serve(&connection.unwrap()));
                }
            });
            let test = std::panic::AssertUnwindSafe(|| test(Source::Url(format!("http://{address}/list?hunter2"))));
            let result = std::panic::catch_unwind(test);
            is_over.store(true, Ordering::SeqCst);
            TcpStream::connect(address).unwrap();
            result.unwrap();
        });
        connections.into_inner()
    }
}

fn uploading(tree: GivenTree) -> Contents {
    let upload = Upload { present: Given::Tree(tree), earlier: EarlierUpload::OnRecord };
    Contents { upload: Some(upload), ..Contents::default() }
}

fn using(path: &str, tree: &GivenTree, others: Contents) -> Contents {
    Contents { uses: vec![Use { path: path.into(), tree: tree.clone() }], ..others }
}

fn hidden_names(folder: &Path) -> usize {
    tree::names_in(folder).unwrap().iter().filter(|name| is_own_name(name)).count()
}

#[test]
fn an_index_fetches_no_other_indexs_calls() {
    let agent = Agent::default();
    let [before, own, after] = ["b", "o", "a"].map(|letter| letter.repeat(5 << 20));
    let wanted = [(".a", "first"), (".gpujob-calls/indexes/3-4", &own), ("empty", ""), ("train.py", "last")];
    let others = [
        (".gpujob-calls/indexes/0-1", &*before),
        (".gpujob-calls/indexes/2-2", "small"),
        (".gpujob-calls/indexes/5-9", &*after),
        (".gpujob-calls/indexes/90-99", "small too"),
    ];
    let contents = uploading(agent.tree(Shape::Folder, &[&wanted[..], &others].concat()));
    for text in [&before, &after] {
        fs::remove_file(agent.ticket().join(ContentDigest::of(&text.as_bytes()[..4 << 20]).hex())).unwrap();
    }
    let for_index = |index| prepare(&agent.sandbox_with(&[]), "uid.a.1", index, &contents);
    let expected = wanted.iter().map(|(name, text)| (name.to_string(), text.to_string())).collect();
    assert!(files_in(&for_index(Some(4)).unwrap().directory) == expected);
    for index in [Some(5), None] {
        assert!(why_not(for_index(index)).contains("the store lacks its part"));
    }
}

#[test]
fn a_tree_comes_whole_from_a_folder_and_from_a_bucket_that_cuts_connections() {
    let agent = Agent::default();
    let large = String::from_iter((0..1_200_000).map(|number| format!("{number} ")));
    let names = Vec::from_iter((0..300).map(|number| format!("deep/{}/er/{number}", number % 3)));
    let mut files = vec![("bin/run", "#!/bin/sh\necho ran"), ("empty", ""), ("large", &large), ("out", "->/etc")];
    files.extend(names.iter().map(|name| (&**name, &**name)));
    let tree = agent.tree(Shape::Folder, &files);
    let check = |ticket| {
        let directory = agent.prepare(&uploading(GivenTree { ticket, ..tree })).unwrap().directory;
        assert!(
            files_in(&directory) == files.iter().map(|(name, text)| (name.to_string(), text.to_string())).collect()
        );
        assert_eq!(shell(&directory, "test ! -x large; bin/run"), "ran\n");
    };
    check(tree.ticket.clone());
    agent.with_bucket(4, check);
}

#[test]
fn a_workspace_takes_a_tree_and_gets_its_record_from_one() {
    let agent = Agent::default();
    write(&agent.folder("run-1"), &[("old.py", "1"), ("train.py", "1"), ("ckpt", "9")]);
    let earlier = EarlierUpload::At(Given::Tree(agent.tree(Shape::Folder, &[("old.py", "1"), ("train.py", "1")])));
    let upload = Some(Upload { present: Given::Tree(agent.tree(Shape::Folder, &[("train.py", "2")])), earlier });
    agent.prepare(&Contents { upload, ..agent.in_workspace("run-1") }).unwrap();
    agent.assert_has("run-1", &[("train.py", "2"), ("ckpt", "9")]);
}

#[test]
fn an_arrays_artifact_has_a_folder_for_each_index_and_takes_few_connections() {
    let agent = Agent::default();
    let texts =
        Vec::from_iter((0..200).map(|index| format!("{index} ").repeat(if index % 50 == 1 { 20_000 } else { 1 })));
    let mut trees = Vec::from_iter(texts.iter().map(|text| agent.tree(Shape::File, &[("model.pt", text)])));
    trees.push(agent.tree(Shape::Folder, &[("a/b", "->../c"), ("c", "last")]));
    trees.push(agent.tree(Shape::Folder, &[]));
    let all = agent.indexes(&trees);
    let connections = agent.with_bucket(u32::MAX, |ticket| {
        let contents = using("in/models", &GivenTree { ticket, ..all }, Contents::default());
        let models = agent.prepare(&contents).unwrap().directory.join("in/models");
        for (index, text) in texts.iter().enumerate() {
            assert_has(&models.join(index.to_string()), &[("model.pt", text)]);
        }
        assert_has(&models.join("200"), &[("a/b", "->../c"), ("c", "last")]);
        assert_has(&models.join("201"), &[]);
    });
    assert!(connections < 20, "{connections}");
}

#[test]
fn a_damaged_artifact_is_refused_with_its_fix_and_leaves_nothing_in_a_workspace() {
    let agent = Agent::default();
    let file = |path: &str, size| Entry { path: path.into(), kind: Kind::File { size, is_executable: false } };
    let with_blob = |letter: &str, damage: fn(PathBuf)| {
        let content = letter.repeat(50_000);
        let tree = agent.tree(Shape::Folder, &[("a", &content)]);
        damage(agent.ticket().join(ContentDigest::of(content.as_bytes()).hex()));
        tree
    };
    let with_contents = |contents: &[u8]| {
        let root = agent.root_of(Shape::Folder, &[file("a", 2)], b"12");
        agent.keep(&Root { contents: vec![Piece::Inline(contents.into())], ..root }.encode())
    };
    let swapped_root = agent.tree(Shape::Folder, &[("swapped", "")]);
    fs::write(agent.ticket().join(swapped_root.digest.hex()), agent.root_of(Shape::Folder, &[], b"").encode()).unwrap();
    // The last entry is the first of its batch.
    let out_of_order = Vec::from_iter((1000..1128).chain([1000]).map(|number| file(&number.to_string(), 0)));
    let leaving = agent.tree(Shape::Folder, &[("a", "1"), ("b", "->../0")]);
    for (tree, words) in [
        (with_blob("x", |blob| fs::write(blob, "X".repeat(50_000)).unwrap()), "another SHA-256"),
        (with_blob("y", |blob| fs::write(blob, "y".repeat(50_001)).unwrap()), "another SHA-256"),
        (with_blob("z", |blob| fs::remove_file(blob).unwrap()), "the store lacks its part"),
        (swapped_root, "another SHA-256"),
        (agent.keep(b"no root"), "its root cannot be read"),
        (with_contents(b"1"), "differ in size"),
        (with_contents(b"123"), "differ in size"),
        (agent.keep(&agent.root_of(Shape::Folder, &out_of_order, b"").encode()), "1000 out of place"),
        (agent.indexes(&[agent.indexes(&[])]), "has indexes"),
        (agent.indexes(std::slice::from_ref(&leaving)), "its link 0/b leads out"),
        (leaving, "its link b leads out"),
    ] {
        let why = why_not(agent.prepare(&using("data", &tree, agent.in_workspace("run-1"))));
        let expected = ["no upload", "the artifact for data", words, "gpujob retry --from"];
        assert!(expected.iter().all(|words| why.contains(words)) && !why.contains("hunter2"), "{why}");
        assert_eq!(tree::names_in(&agent.folder("run-1")).unwrap(), NOTHING);
    }
}

#[test]
fn without_a_workspace_an_artifact_replaces_the_uploads_files_and_no_volumes() {
    let agent = Agent::default();
    let upload = || uploading(agent.tree(Shape::Folder, &[("data/old", "1"), ("linked", "->data"), ("x", "1")]));
    let prepare = |path: &str, tree: &GivenTree| {
        let files = [("gpujob-work/data/ref/kept", "volume"), (&format!("{ARTIFACT_MOUNT}-0/blob"), "")];
        let contents = Contents { mounts: vec!["data/ref".into()], has_downloads: true, ..upload() };
        agent.prepare_in(&agent.sandbox_with(&files), &using(path, tree, contents))
    };
    let folder = agent.tree(Shape::Folder, &[("new", "2"), ("ref/kept", "artifact")]);
    let expected = [("data/new", "2"), ("data/ref/kept", "volume"), ("linked", "->data"), ("x", "1")];
    assert_has(&prepare("data", &folder).unwrap().directory, &expected);
    assert!(why_not(prepare("data/ref/kept", &folder)).contains("a volume is mounted there"));
    assert!(why_not(prepare("linked/a", &folder)).contains("linked is a file or a link"));

    let file = agent.tree(Shape::File, &[("model.pt", "3")]);
    assert_has(
        &agent.prepare(&using("data", &file, upload())).unwrap().directory,
        &[("data", "3"), expected[2], expected[3]],
    );
}

#[test]
fn a_workspace_keeps_one_version_of_an_artifact_and_never_replaces_a_steps_work() {
    let agent = Agent::default();
    let workspace = agent.folder("run-1");
    let prepare = |path: &str, tree: &GivenTree| agent.prepare(&using(path, tree, agent.in_workspace("run-1")));
    let first = agent.tree(Shape::Folder, &[("rows", "1")]);
    std::thread::scope(|scope| {
        for _ in 0..6 {
            scope.spawn(|| assert_eq!(shell(&prepare("in/data", &first).unwrap().directory, "cat in/data/rows"), "1"));
        }
    });
    assert!(fs::read_link(workspace.join("in/data")).unwrap().is_relative());
    assert_eq!((hidden_names(&workspace), hidden_names(&workspace.join("in"))), (1, 0));
    fs::remove_dir_all(agent.ticket()).unwrap();
    prepare("in/data", &first).unwrap();

    let second = agent.tree(Shape::File, &[("rows", "2")]);
    prepare("in/data", &second).unwrap();
    assert_eq!((shell(&workspace, "cat in/data"), hidden_names(&workspace)), ("2".into(), 1));

    write(&workspace, &[("own/x", "9"), ("own-link", "->own")]);
    for path in ["own", "own/x", "own-link", "own-link/y"] {
        assert!(why_not(prepare(path, &second)).contains("choose another path in uses"));
    }
    assert_eq!((shell(&workspace, "cat own-link/*"), hidden_names(&workspace)), ("9".into(), 1));
}

#[test]
fn a_borrower_reads_the_lenders_artifacts_and_its_own_replace_none_of_those() {
    let agent = Agent::default();
    let [lent, own] = ["lent", "own"].map(|text| agent.tree(Shape::Folder, &[("rows", text)]));
    for path in ["in/a", "in/b", "c"] {
        agent.prepare(&using(path, &lent, agent.in_workspace("run-1"))).unwrap();
    }
    agent.run_step("job-b", &[], "test -L in");
    for path in ["in/a", "c"] {
        agent.prepare(&using(path, &own, agent.in_workspace("job-b"))).unwrap();
    }
    let read = |folder| shell(&agent.folder(folder), "cat in/a/rows in/b/rows c/rows");
    assert_eq!([read("job-b"), read("run-1")], ["ownlentown", "lentlentlent"]);
}
