//! Works out how many nodes a script gets, and what it gets on each. Slurm counts by task, and a step by node.

use super::directives::Directives;
use super::gpus::{self, GpuRequest, Per};
use super::values::{mebibytes, positive};
use super::variables::Variables;
use gpujob_core::api::Resources;
use gpujob_core::api::quantity::{Size, format_mebibytes};

/// A common default. Each Slurm site chooses its own.
const DEFAULT_MIB_PER_CPU: u64 = 2048;
const A_COUNT: &str = "a whole number from 1";
const A_SIZE: &str = "a whole number of MiB, or one with K, M, G or T";

pub struct Allocation {
    pub nodes: u32,
    pub tasks: u32,
    pub resources: Resources,
    pub gpu_model: Option<String>,
}

/// How the tasks are spread over the nodes. If they do not divide evenly, the first nodes get one more.
#[derive(Clone, Copy)]
struct Layout {
    nodes: u32,
    tasks: u32,
    tasks_per_gpu: Option<u32>,
}

impl Layout {
    fn most_tasks_on_a_node(self) -> u32 {
        self.tasks.div_ceil(self.nodes)
    }

    fn tasks_on_each_node(self) -> String {
        let with_more = self.tasks % self.nodes;
        let runs = [(self.most_tasks_on_a_node(), with_more), (self.tasks / self.nodes, self.nodes - with_more)];
        let runs = runs.into_iter().filter(|(_, nodes)| *nodes > 0);
        runs.map(|(tasks, nodes)| repeated(tasks, nodes)).collect::<Vec<_>>().join(",")
    }
}

/// Slurm's notation for one value on several nodes: `2(x3)` is 2 on each of three nodes.
fn repeated(value: u32, nodes: u32) -> String {
    if nodes == 1 { value.to_string() } else { format!("{value}(x{nodes})") }
}

/// `listed_nodes` is the length of `--nodelist`.
pub fn read(
    directives: &mut Directives,
    listed_nodes: Option<u32>,
    variables: &mut Variables,
) -> Result<Allocation, String> {
    let requests = gpus::read(directives)?;
    let layout = read_layout(directives, &requests, listed_nodes, variables)?;
    let gpus = gpus_on_a_node(directives, &requests, layout, variables);
    if let Some(binding) = directives.take("gpu-bind") {
        if binding.value.trim_start_matches("verbose,") == "none" {
            variables.set("SLURM_GPU_BIND", "none");
        } else {
            directives.note(&binding, "not carried over: only --gpus-per-task and --ntasks-per-gpu bind GPUs");
        }
    }
    let cpus = read_cpus(directives, layout, gpus, variables)?;
    let memory = read_memory(directives, cpus, gpus, variables)?;
    let disk = directives.take_parsed("tmp", mebibytes, A_SIZE)?;
    let size = |mebibytes| Size::from(format_mebibytes(mebibytes).as_str());
    let resources = Resources {
        cpu: Some(cpus.to_string().as_str().into()),
        memory: Some(size(memory)),
        gpu: Some(gpus).filter(|gpus| *gpus > 0),
        disk: disk.filter(|disk| *disk > 0).map(size),
        ..Resources::default()
    };
    let typed = requests.iter().find(|request| request.model.is_some() && gpus > 0);
    if let Some(request) = typed {
        directives.note(&request.directive, "the type has to match the agents' attribute gpu_model");
    }
    let gpu_model = typed.and_then(|request| request.model.clone());
    Ok(Allocation { nodes: layout.nodes, tasks: layout.tasks, resources, gpu_model })
}

fn read_nodes(directives: &mut Directives) -> Result<Option<u32>, String> {
    let Some(directive) = directives.take("nodes") else { return Ok(None) };
    let range = |text: &str| {
        let (least, most) = text.split_once('-').unwrap_or((text, text));
        Some((positive(least)?, positive(most)?)).filter(|(least, most)| least <= most)
    };
    let (least, most) = directive.parse(range, "a whole number from 1, or a range such as 2-4")?;
    if most > least {
        directives.note(&directive, format!("a step has a fixed size, so it gets {least}"));
    }
    Ok(Some(least))
}

fn read_layout(
    directives: &mut Directives,
    requests: &[GpuRequest],
    listed_nodes: Option<u32>,
    variables: &mut Variables,
) -> Result<Layout, String> {
    let gpus_per = |per| requests.iter().find(|request| request.per == per && request.count > 0).map(|one| one.count);
    let given_nodes = read_nodes(directives)?.or(listed_nodes);
    let per_node = directives.take_parsed("ntasks-per-node", positive, A_COUNT)?;
    let per_gpu = directives.take_parsed("ntasks-per-gpu", positive, A_COUNT)?;
    let given_tasks = directives.take_parsed("ntasks", positive, A_COUNT)?;

    let for_tasks = given_tasks.zip(per_node).map(|(tasks, per_node)| tasks.div_ceil(per_node));
    let for_gpus = gpus_per(Per::Job).zip(gpus_per(Per::Node)).map(|(all, per_node)| all.div_ceil(per_node));
    let mut nodes = given_nodes.or(for_tasks).or(for_gpus).unwrap_or(1);
    let all_gpus = gpus_per(Per::Job).or(gpus_per(Per::Node).map(|gpus| gpus.saturating_mul(nodes)));
    let known_tasks = given_tasks
        .or(per_node.map(|tasks| tasks.saturating_mul(nodes)))
        .or(per_gpu.zip(all_gpus).map(|(tasks, gpus)| tasks.saturating_mul(gpus)))
        .or(all_gpus.zip(gpus_per(Per::Task)).map(|(gpus, per_task)| gpus.div_ceil(per_task)));
    let tasks = known_tasks.unwrap_or(nodes);
    if listed_nodes.is_some_and(|listed| listed < nodes) {
        return Err(format!("--nodelist has fewer names than the {nodes} nodes; list all that may be used, or none"));
    }
    if tasks < nodes {
        directives.note_on_script(format!("there are fewer tasks than nodes, so it gets {tasks} of those"));
        nodes = tasks;
    }
    if given_nodes.or(for_tasks).or(for_gpus).is_none() && per_node.is_none() && tasks > 1 {
        directives.note_on_script(format!("all {tasks} tasks run on one node; to spread them, add --nodes"));
    }
    let layout = Layout { nodes, tasks, tasks_per_gpu: per_gpu };
    variables.set("SLURM_NNODES", nodes);
    variables.set("SLURM_JOB_NUM_NODES", nodes);
    variables.set("SLURM_TASKS_PER_NODE", layout.tasks_on_each_node());
    variables.set_if_given("SLURM_NTASKS", known_tasks);
    variables.set_if_given("SLURM_NPROCS", known_tasks);
    variables.set_if_given("SLURM_NTASKS_PER_NODE", per_node);
    variables.set_if_given("SLURM_NTASKS_PER_GPU", per_gpu);
    Ok(layout)
}

fn gpus_on_a_node(
    directives: &mut Directives,
    requests: &[GpuRequest],
    layout: Layout,
    variables: &mut Variables,
) -> u32 {
    let mut most = layout.tasks_per_gpu.map_or(0, |tasks| layout.most_tasks_on_a_node().div_ceil(tasks));
    for GpuRequest { per, count, directive, .. } in requests {
        let (variable, on_a_node) = match per {
            Per::Node => ("SLURM_GPUS_PER_NODE", *count),
            Per::Job => ("SLURM_GPUS", count.div_ceil(layout.nodes)),
            Per::Task => ("SLURM_GPUS_PER_TASK", count.saturating_mul(layout.most_tasks_on_a_node())),
        };
        if *per == Per::Job && count % layout.nodes != 0 {
            directives.note(directive, format!("all nodes get the same, so each has {on_a_node}"));
        }
        if *count > 0 {
            variables.set(variable, count);
        }
        most = most.max(on_a_node);
    }
    variables.set_if_given("SLURM_GPUS_ON_NODE", Some(most).filter(|gpus| *gpus > 0));
    most
}

fn read_cpus(directives: &mut Directives, layout: Layout, gpus: u32, variables: &mut Variables) -> Result<u32, String> {
    let tasks = layout.most_tasks_on_a_node();
    let mut cpus = tasks;
    if let Some(directive) = directives.take_one_of(&["cpus-per-task", "cpus-per-gpu"])? {
        let each = directive.parse(positive, A_COUNT)?;
        if directive.name == "cpus-per-task" {
            variables.set("SLURM_CPUS_PER_TASK", each);
            cpus = each.saturating_mul(tasks);
        } else {
            variables.set("SLURM_CPUS_PER_GPU", each);
            cpus = each.saturating_mul(gpus).max(tasks);
        }
    }
    cpus = cpus.max(directives.take_parsed("mincpus", positive, A_COUNT)?.unwrap_or(0));
    variables.set("SLURM_CPUS_ON_NODE", cpus);
    variables.set("SLURM_JOB_CPUS_PER_NODE", repeated(cpus, layout.nodes));
    // Divide the CPUs among Slurm's tasks, since a step's default for this variable assumes one process per GPU.
    if tasks > 1 {
        variables.set("OMP_NUM_THREADS", cpus / tasks);
    }
    Ok(cpus)
}

fn read_memory(directives: &mut Directives, cpus: u32, gpus: u32, variables: &mut Variables) -> Result<u64, String> {
    let default = DEFAULT_MIB_PER_CPU * u64::from(cpus);
    let fallback =
        format!("it gets {} on each node; to change that, add --sbatch=--mem=SIZE", format_mebibytes(default));
    let Some(directive) = directives.take_one_of(&["mem", "mem-per-cpu", "mem-per-gpu"])? else {
        directives.note_on_script(format!("no memory is asked for, so {fallback}"));
        return Ok(default);
    };
    let (variable, units) = match directive.name {
        "mem" => ("SLURM_MEM_PER_NODE", 1),
        "mem-per-cpu" => ("SLURM_MEM_PER_CPU", cpus),
        _ if gpus == 0 => return Err(directive.error("needs GPUs; add --gres=gpu:1, or use --mem")),
        _ => ("SLURM_MEM_PER_GPU", gpus),
    };
    let each = directive.parse(mebibytes, A_SIZE)?;
    if each == 0 {
        directives.note(&directive, format!("a step cannot ask for all that an agent has, so {fallback}"));
        return Ok(default);
    }
    variables.set(variable, each);
    Ok(each.saturating_mul(units.into()))
}
