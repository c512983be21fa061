//! Which rank of which job this process is, from what MPI's launchers put in its environment.

use std::fs;
use std::sync::OnceLock;

use crate::environment::variable;
use crate::process_notes;

/// One process of a job that an MPI launcher or Slurm has started.
#[derive(Clone, Debug, PartialEq)]
pub struct Rank {
    /// The process's number, from 0, among all the job's processes on all hosts.
    pub number: usize,
    /// How many processes the job has.
    pub size: usize,
    /// The job's id, which is the same for all its ranks and for no other job.
    pub job: String,
}

/// The variables of one family of launchers.
struct Launcher {
    rank: &'static str,
    size: &'static str,
    /// The variables that together tell one job from another. Any may be absent.
    job: &'static [&'static str],
}

/// The launchers, in the order in which they are tried. Slurm is last, since an `mpirun` inside an allocation hands
/// down the Slurm rank of its own daemon.
const LAUNCHERS: [Launcher; 3] = [
    Launcher {
        rank: "OMPI_COMM_WORLD_RANK",
        size: "OMPI_COMM_WORLD_SIZE",
        // Before Open MPI 5 the namespace has only 16 bits that vary. The second variable is random.
        job: &["PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"],
    },
    Launcher {
        rank: "PMI_RANK",
        size: "PMI_SIZE",
        job: &["PMI_JOBID", "PMI_KVSNAME", "SLURM_JOB_ID", "SLURM_STEP_ID"],
    },
    // A batch script has a rank too, but no step.
    Launcher {
        rank: "SLURM_PROCID",
        size: "SLURM_STEP_NUM_TASKS",
        job: &["SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID"],
    },
];

impl Rank {
    /// Returns the rank of this process, if it is one of a job of two ranks or more.
    pub fn of_this_process() -> Option<&'static Rank> {
        static RANK: OnceLock<Option<Rank>> = OnceLock::new();
        let folder = || Some(std::env::current_dir().ok()?.display().to_string());
        RANK.get_or_init(|| Rank::read(variable, || hydra_address().or_else(folder))).as_ref()
    }

    /// Finds the rank in the variables. If no variable names the job, `fallback_name` is asked for a name.
    fn read(variable: impl Fn(&str) -> Option<String>, fallback_name: impl FnOnce() -> Option<String>) -> Option<Rank> {
        let (launcher, rank, size) = LAUNCHERS
            .iter()
            .find_map(|launcher| Some((launcher, variable(launcher.rank)?, variable(launcher.size)?)))?;
        let numbers = rank.trim().parse().ok().zip(size.trim().parse().ok());
        let Some((number, size)) = numbers.filter(|(number, size)| number < size) else {
            let Launcher { rank: rank_name, size: size_name, .. } = launcher;
            log::warn!("{rank_name}={rank} is no rank of {size_name}={size}, so this process chooses its GPUs alone");
            return None;
        };
        if size == 1 {
            return None;
        }
        let mut names: Vec<String> = launcher.job.iter().filter_map(|name| variable(name)).collect();
        if names.is_empty() {
            names.extend(fallback_name());
        }
        // The names are hashed, since listings show the id, and Open MPI's random name is also a key of its fabric.
        let hash = blake3::hash(format!("{size} {names:?}").as_bytes());
        Some(Rank { number, size, job: outboard_base::units::hex(&hash.as_bytes()[..8]) })
    }
}

/// Returns a random id for a job that no launcher has started.
pub(crate) fn new_job_id() -> String {
    outboard_base::units::hex(&outboard_base::random::<8>().unwrap_or_default())
}

/// Returns the address of MPICH's launcher, if that started this process. The launcher names its job in no variable,
/// but gives its own address to its proxy on each host.
fn hydra_address() -> Option<String> {
    process_notes::ancestors().find_map(|pid| {
        let command = fs::read_to_string(format!("/proc/{pid}/cmdline")).ok()?;
        let mut words = command.split('\0');
        if !words.next()?.ends_with("hydra_pmi_proxy") {
            return None;
        }
        words.skip_while(|word| *word != "--control-port").nth(1).map(String::from)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(settings: &str) -> Option<Rank> {
        let variable =
            |name: &str| settings.split(' ').find_map(|it| Some(it.strip_prefix(name)?.strip_prefix('=')?.into()));
        Rank::read(variable, || None)
    }

    #[test]
    fn mpirun_comes_before_the_allocation_that_it_runs_in() {
        let slurm = "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_JOB_ID=7";
        let place = |settings: &str| read(settings).map(|rank| (rank.number, rank.size));
        assert_eq!(place(slurm), Some((1, 2)));
        assert_eq!(place(&format!("{slurm} OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8")), Some((5, 8)));
        assert_eq!(place(&format!("{slurm} PMI_RANK=3 PMI_SIZE=4")), Some((3, 4)));
        assert_eq!(place(&format!("{slurm} PMI_RANK=0 PMI_SIZE=1")), None);
    }

    #[test]
    fn a_batch_script_and_nonsense_are_no_ranks() {
        for settings in
            ["SLURM_PROCID=0 SLURM_NTASKS=4", "PMI_RANK=4 PMI_SIZE=4", "PMI_RANK=-1 PMI_SIZE=4", "PMI_SIZE=2"]
        {
            assert_eq!(read(settings), None, "{settings}");
        }
    }
}
