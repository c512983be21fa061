//! The records of jobs: one SQLite file, and a folder of logs for each job.
//!
//! Each change is committed as it happens, so it outlives a killed process. Whether a job is running is not stored,
//! but told by a lock that its command holds.

use std::collections::{HashMap, VecDeque};
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use outboard_base::units::wall_clock;
use outboard_base::{files, folders};
use rusqlite::{Connection, OptionalExtension, Row, TransactionBehavior, params};
use serde::{Deserialize, Serialize};

use crate::database;
use crate::fingerprint::Fingerprint;
use crate::inputs::{Input, pack, unpack};
use crate::resume::Stamp;

/// What makes two commands the same job.
pub struct Spec {
    /// "map" or "each".
    pub kind: String,
    pub command: Vec<OsString>,
    /// The replacement string, if it is not `{}`.
    pub marker: Option<String>,
    pub folder: PathBuf,
}

/// How a sweep last ran.
pub struct Setup {
    /// As words of `map`'s command line.
    pub options: Vec<OsString>,
    /// The version of the program that its results belong to.
    pub program: Fingerprint,
}

pub struct Job {
    pub id: u32,
    pub spec: Spec,
    /// In seconds since 1970.
    pub created: f64,
    pub running: bool,
    pub counts: Counts,
}

#[derive(Clone, Copy, Default, Serialize)]
pub struct Counts {
    pub pending: u32,
    pub running: u32,
    pub succeeded: u32,
    pub failed: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Pending,
    Running,
    Succeeded,
    Failed,
}

impl State {
    pub fn name(self) -> &'static str {
        match self {
            State::Pending => "pending",
            State::Running => "running",
            State::Succeeded => "succeeded",
            State::Failed => "failed",
        }
    }

    /// Nothing runs once the job's command has gone, whatever it last wrote.
    fn read(name: &str, job_runs: bool) -> State {
        let mut all = [State::Succeeded, State::Failed].into_iter().chain(job_runs.then_some(State::Running));
        all.find(|state| state.name() == name).unwrap_or(State::Pending)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Gpu {
    /// Without its token.
    pub server: String,
    pub index: u32,
    pub name: String,
}

/// How an attempt ended.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Outcome {
    /// As a shell would give it: 128 and the number after a signal.
    pub exit_status: Option<i32>,
    pub seconds: f64,
    /// Absent exactly if it succeeded.
    pub error: Option<String>,
}

impl Outcome {
    pub fn state(&self) -> State {
        if self.error.is_none() { State::Succeeded } else { State::Failed }
    }
}

pub struct Task {
    pub number: u32,
    pub input: Input,
    pub state: State,
    pub attempts: u32,
    pub gpu: Option<Gpu>,
    pub started: Option<f64>,
    pub seconds: Option<f64>,
    pub exit_status: Option<i32>,
    pub error: Option<String>,
    /// The state of its files when it succeeded.
    pub stamp: Option<Stamp>,
}

/// A task that is to be run.
#[derive(Clone)]
pub struct Todo {
    pub number: u32,
    pub input: Input,
}

/// A task that succeeded in an earlier run of its job.
pub struct Earlier {
    pub task: Todo,
    /// How many tasks that are still to be run come before it, in the order of the inputs.
    pub todo_before: usize,
}

/// The tasks for a list of inputs, in that list's order.
#[derive(Default)]
pub struct Entered {
    pub todo: Vec<Todo>,
    pub earlier: Vec<Earlier>,
}

/// The sole right to run a job, for as long as this is held.
pub struct Claim {
    pub job: u32,
    _lock: File,
}

pub struct Store {
    folder: PathBuf,
    database: Connection,
}

pub fn now() -> f64 {
    wall_clock().as_secs_f64()
}

fn hash_of(inputs: &[Input]) -> String {
    let mut hasher = blake3::Hasher::new();
    for input in inputs {
        hasher.update(&input.len().to_le_bytes()).update(&pack(input));
    }
    hasher.finalize().to_string()
}

/// The files that hold a task's standard output and standard error. One that would be empty is not made.
pub fn logs(records: &Path, job: u32, number: u32) -> [PathBuf; 2] {
    ["out", "err"].map(|stream| records.join(format!("{job}/{number}.{stream}")))
}

/// Marks this process as one that tidies up after the job's command. The next [`Store::claim`] waits for it to end.
pub fn hold_back_claims(records: &Path, job: u32) -> std::io::Result<File> {
    let file = files::open_lock(&records.join(format!("{job}/keepers.lock")))?;
    file.lock_shared().map(|()| file)
}

impl Store {
    /// This user's records.
    pub fn usual() -> Result<Store> {
        match std::env::var_os("OUTBOARD_JOBS_DIR").filter(|folder| !folder.is_empty()) {
            Some(folder) => Store::open(&std::path::absolute(folder)?),
            None => Store::open(&folders::state()?.join("jobs")),
        }
    }

    pub fn open(folder: &Path) -> Result<Store> {
        let path = folder.join("jobs.sqlite");
        let open = || -> Result<Connection> {
            files::create_private_dir(folder)?;
            // SQLite does not wait its turn to change a file's journal mode.
            let _alone = files::lock(&folder.join("open.lock"))?;
            database::open(&path)
        };
        let context =
            || format!("cannot use the records in {} (OUTBOARD_JOBS_DIR names another folder)", path.display());
        Ok(Store { folder: folder.into(), database: open().with_context(context)? })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    fn job_folder(&self, job: u32) -> PathBuf {
        self.folder.join(job.to_string())
    }

    /// A new job with no tasks.
    pub fn create(&self, spec: &Spec) -> Result<Claim> {
        let sql = "INSERT INTO jobs (kind, command, marker, folder, inputs_hash, created) VALUES (?, ?, ?, ?, '', ?)";
        let folder = spec.folder.as_os_str().as_bytes();
        self.database.execute(sql, params![spec.kind, pack(&spec.command), spec.marker, folder, now()])?;
        self.claim(self.database.last_insert_rowid().try_into()?)
    }

    /// How a job last ran. It is empty if that was not recorded.
    pub fn setup(&self, job: u32) -> Result<Setup> {
        let sql = "SELECT options, program FROM jobs WHERE id = ?";
        let read = |row: &Row| Ok((row.get::<_, Option<Vec<u8>>>(0)?, row.get::<_, Option<String>>(1)?));
        let (options, program) = self.database.query_row(sql, [job], read)?;
        let program = program.map(|json| serde_json::from_str(&json)).transpose()?.unwrap_or_default();
        Ok(Setup { options: unpack(&options.unwrap_or_default()), program })
    }

    /// Records how a job runs from now on.
    pub fn set_setup(&self, claim: &Claim, setup: &Setup) -> Result<()> {
        self.update(
            "UPDATE jobs SET options = ?, program = ? WHERE id = ?",
            params![pack(&setup.options), serde_json::to_string(&setup.program)?, claim.job],
        )
    }

    /// The last job with this command and these inputs, or else the last with this command.
    pub fn find(&self, spec: &Spec, inputs: &[Input]) -> Result<Option<u32>> {
        let sql = "SELECT id FROM jobs WHERE kind = ? AND command = ? AND marker IS ? AND folder = ?
                   ORDER BY inputs_hash = ? DESC, id DESC LIMIT 1";
        let folder = spec.folder.as_os_str().as_bytes();
        let values = params![spec.kind, pack(&spec.command), spec.marker, folder, hash_of(inputs)];
        Ok(self.database.query_row(sql, values, |row| row.get(0)).optional()?)
    }

    pub fn claim(&self, job: u32) -> Result<Claim> {
        let folder = self.job_folder(job);
        let context = || format!("cannot lock {}", folder.display());
        files::create_private_dir(&folder).with_context(context)?;
        let lock = files::open_lock(&folder.join("command.lock")).with_context(context)?;
        // Those who only look hold the lock too, for an instant.
        let mut tries = (0..50).map(|attempt| {
            std::thread::sleep(Duration::from_millis(attempt));
            lock.try_lock()
        });
        ensure!(tries.any(|taken| taken.is_ok()), "job {job} is still running; wait for it, or end its command first");
        drop(files::lock(&folder.join("keepers.lock")).with_context(context)?);
        self.database.execute("UPDATE tasks SET state = 'pending' WHERE job = ? AND state = 'running'", [job])?;
        Ok(Claim { job, _lock: lock })
    }

    fn is_running(&self, job: u32) -> bool {
        File::open(self.job_folder(job).join("command.lock")).is_ok_and(|lock| lock.try_lock_shared().is_err())
    }

    /// Gives each input a task, and sets those pending that have not succeeded. Inputs are recognised by their values,
    /// not their places, so a list that was extended or reordered keeps its results.
    pub fn enter(&mut self, claim: &Claim, inputs: Vec<Input>) -> Result<Entered> {
        let (job, tasks) = (claim.job, self.tasks(claim.job)?);
        let mut last = tasks.last().map_or(0, |task| task.number);
        let mut known: HashMap<Input, VecDeque<(u32, State)>> = HashMap::new();
        for task in tasks {
            known.entry(task.input).or_default().push_back((task.number, task.state));
        }
        let change = self.database.transaction_with_behavior(TransactionBehavior::Immediate)?;
        change.execute("UPDATE jobs SET inputs_hash = ? WHERE id = ?", params![hash_of(&inputs), job])?;
        let sql = "INSERT INTO tasks (job, number, input) VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET state = 'pending'";
        let mut insert = change.prepare(sql)?;
        let mut entered = Entered::default();
        for input in inputs {
            let number = match known.get_mut(&input).and_then(VecDeque::pop_front) {
                Some((number, State::Succeeded)) => {
                    entered.earlier.push(Earlier { task: Todo { number, input }, todo_before: entered.todo.len() });
                    continue;
                }
                Some((number, _)) => number,
                None => {
                    last += 1;
                    last
                }
            };
            insert.execute(params![job, number, pack(&input)])?;
            entered.todo.push(Todo { number, input });
        }
        drop(insert);
        change.commit()?;
        Ok(entered)
    }

    /// Sets the state of tasks that are not running. A success stands for their files as they are now.
    pub fn restate(&self, claim: &Claim, numbers: &[u32], state: State) -> Result<()> {
        let change = rusqlite::Transaction::new_unchecked(&self.database, TransactionBehavior::Immediate)?;
        for &number in numbers {
            self.update(
                "UPDATE tasks SET state = ?, stamp = ? WHERE job = ? AND number = ?",
                params![state.name(), self.stamp(claim.job, number, state)?, claim.job, number],
            )?;
        }
        Ok(change.commit()?)
    }

    /// The stamp, as it is stored, of a task that gets this state now. Only a success has one.
    fn stamp(&self, job: u32, number: u32, state: State) -> Result<Option<String>> {
        if state != State::Succeeded {
            return Ok(None);
        }
        let sql = "SELECT folder, input FROM tasks JOIN jobs ON id = job WHERE job = ? AND number = ?";
        let read = |row: &Row| Ok((row.get::<_, Vec<u8>>(0)?, row.get::<_, Vec<u8>>(1)?));
        let (folder, input) = self.database.query_row(sql, [job, number], read)?;
        let stamp = Stamp::take(&logs(&self.folder, job, number), OsStr::from_bytes(&folder).as_ref(), &unpack(&input));
        Ok(Some(serde_json::to_string(&stamp)?))
    }

    /// Adds a task under a number that another store gave it.
    pub fn add(&self, claim: &Claim, task: &Todo) -> Result<()> {
        self.update(
            "INSERT INTO tasks (job, number, input) VALUES (?, ?, ?)",
            params![claim.job, task.number, pack(&task.input)],
        )
    }

    /// Says of the attempt that is running that it was in fact `attempts` of them, the last on `gpu`.
    pub fn ran_elsewhere(&self, job: u32, number: u32, gpu: Option<&Gpu>, attempts: u32) -> Result<()> {
        self.update(
            "UPDATE tasks SET attempts = attempts - 1 + ?, server = ?, gpu = ?, gpu_name = ? WHERE job = ? AND number = ?",
            params![attempts, gpu.map(|it| &it.server), gpu.map(|it| it.index), gpu.map(|it| &it.name), job, number],
        )
    }

    fn update(&self, sql: &str, values: impl rusqlite::Params) -> Result<()> {
        let done = self.database.prepare(sql).and_then(|mut statement| statement.execute(values));
        done.map(drop).with_context(|| format!("cannot write to the records in {}", self.folder.display()))
    }

    /// Begins an attempt. The logs of the one before are removed.
    pub fn start(&self, job: u32, number: u32, gpu: Option<&Gpu>) -> Result<()> {
        logs(&self.folder, job, number).iter().for_each(|path| drop(fs::remove_file(path)));
        self.update(
            "UPDATE tasks SET state = 'running', attempts = attempts + 1, server = ?, gpu = ?, gpu_name = ?, started = ?,
             seconds = NULL, exit_status = NULL, error = NULL WHERE job = ? AND number = ?",
            params![gpu.map(|it| &it.server), gpu.map(|it| it.index), gpu.map(|it| &it.name), now(), job, number],
        )
    }

    /// Ends the attempt that is running, if one is.
    pub fn finish(&self, job: u32, number: u32, state: State, outcome: &Outcome) -> Result<()> {
        let stamp = self.stamp(job, number, state)?;
        self.update(
            "UPDATE tasks SET state = ?, seconds = ?, exit_status = ?, error = ?, stamp = ?
             WHERE job = ? AND number = ? AND state = 'running'",
            params![state.name(), outcome.seconds, outcome.exit_status, outcome.error, stamp, job, number],
        )
    }

    /// All jobs, the oldest first.
    pub fn jobs(&self) -> Result<Vec<Job>> {
        let mut select = self.database.prepare("SELECT id FROM jobs ORDER BY id")?;
        let ids: Vec<u32> = select.query_map([], |row| row.get(0))?.collect::<Result<_, _>>()?;
        ids.into_iter().map(|id| self.job(id)).collect()
    }

    pub fn last_job(&self) -> Result<Option<u32>> {
        Ok(self.database.query_row("SELECT max(id) FROM jobs", [], |row| row.get(0))?)
    }

    pub fn job(&self, id: u32) -> Result<Job> {
        let running = self.is_running(id);
        let read = |row: &Row| {
            let (command, folder): (Vec<u8>, Vec<u8>) = (row.get("command")?, row.get("folder")?);
            let (command, folder) = (unpack(&command), OsStr::from_bytes(&folder).into());
            let spec = Spec { kind: row.get("kind")?, command, marker: row.get("marker")?, folder };
            Ok(Job { id, spec, created: row.get("created")?, running, counts: Counts::default() })
        };
        let Some(mut job) = self.database.query_row("SELECT * FROM jobs WHERE id = ?", [id], read).optional()? else {
            bail!("there is no job {id}; `outboard jobs` lists them");
        };
        let mut select = self.database.prepare("SELECT state, count(*) FROM tasks WHERE job = ? GROUP BY state")?;
        for group in select.query_map([id], |row| Ok((row.get::<_, String>(0)?, row.get::<_, u32>(1)?)))? {
            let (state, count) = group?;
            *match State::read(&state, running) {
                State::Pending => &mut job.counts.pending,
                State::Running => &mut job.counts.running,
                State::Succeeded => &mut job.counts.succeeded,
                State::Failed => &mut job.counts.failed,
            } += count;
        }
        Ok(job)
    }

    /// A job's tasks, by number.
    pub fn tasks(&self, job: u32) -> Result<Vec<Task>> {
        let running = self.is_running(job);
        let read = |row: &Row| {
            let gpu =
                |server| Ok::<_, rusqlite::Error>(Gpu { server, index: row.get("gpu")?, name: row.get("gpu_name")? });
            Ok(Task {
                number: row.get("number")?,
                input: unpack(&row.get::<_, Vec<u8>>("input")?),
                state: State::read(&row.get::<_, String>("state")?, running),
                attempts: row.get("attempts")?,
                gpu: row.get::<_, Option<String>>("server")?.map(gpu).transpose()?,
                started: row.get("started")?,
                seconds: row.get("seconds")?,
                exit_status: row.get("exit_status")?,
                error: row.get("error")?,
                stamp: row.get::<_, Option<String>>("stamp")?.and_then(|json| serde_json::from_str(&json).ok()),
            })
        };
        let mut select = self.database.prepare("SELECT * FROM tasks WHERE job = ? ORDER BY number")?;
        Ok(select.query_map([job], read)?.collect::<Result<_, _>>()?)
    }

    /// Deletes a job's records and logs.
    pub fn remove(&mut self, job: u32) -> Result<()> {
        let _claim = self.claim(job)?;
        let change = self.database.transaction_with_behavior(TransactionBehavior::Immediate)?;
        change.execute("DELETE FROM tasks WHERE job = ?", [job])?;
        change.execute("DELETE FROM jobs WHERE id = ?", [job])?;
        change.commit()?;
        let folder = self.job_folder(job);
        fs::remove_dir_all(&folder).with_context(|| format!("cannot remove {}", folder.display()))
    }
}
