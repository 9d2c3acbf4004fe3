"""Held out: compiled languages."""

from bench.everyday.cases import Project, case
from bench.everyday.manifests import dependency, pom


def _crate(name, dependencies):
    return f'[package]\nname = "{name}"\nversion = "0.1.0"\nedition = "2021"\n\n[dependencies]\n{dependencies}\n'


CARGO = Project(
    "cargo-workspace",
    "cargo",
    files={
        ".gitignore": "/target\n",
        "Cargo.toml": '[workspace]\nmembers = ["crates/*"]\nresolver = "2"\n',
        "crates/dates/Cargo.toml": _crate("dates", 'tinydate = "1"'),
        "crates/dates/src/lib.rs": "/// ```\n/// assert!(!dates::version().is_empty());\n/// ```\n"
        "pub fn version() -> &'static str {\n    tinydate::VERSION\n}\n",
        "crates/cli/Cargo.toml": _crate("cli", 'dates = { path = "../dates" }'),
        "crates/cli/src/main.rs": 'fn main() {\n    println!("{}", dates::version());\n}\n',
    },
    home={".cargo/config.toml": '\n[alias]\nrel = "build --release"\n'},
    cases=[
        case("cargo check", "install", "build"),
        case("cargo test --workspace --locked", "build"),
        case("cargo rel", "build", check="target/release/cli"),
        case("cargo add -p cli tinypad && cargo fetch", "install").then("cargo run -p cli", "build", stdout=True),
    ],
)

GO = Project(
    "go-service",
    "Go",
    files={
        ".gitignore": "/bin\n*.out\n",
        "go.mod": "module acme.example/service\n\ngo 1.19\n",
        "cmd/service/main.go": 'package main\n\nimport "acme.example/service/clock"\n\n'
        "func main() { println(clock.Now()) }\n",
        "clock/clock.go": 'package clock\n\nimport "example.com/date"\n\n//go:generate cp zones.in zones.txt\n'
        "func Now( ) string { return date.Version }\n",
        "clock/zones.in": "UTC\n",
        "clock/clock_test.go": 'package clock\n\nimport "testing"\n\nfunc TestNow(t *testing.T) { Now() }\n',
    },
    cases=[
        case("go get example.com/date", "install").then("go vet ./...", "build"),
        case("go generate ./... && go fmt ./...", "edit paths=clock/**", stdout=True),
        case("go test -coverprofile=coverage.out ./clock", "build"),
        case("go build ./cmd/service", "build", check="./service 2>&1"),
    ],
)

MAVEN = Project(
    "maven-modules",
    "Maven",
    files={
        ".gitignore": "target/\n",
        "pom.xml": pom("all", extra="  <packaging>pom</packaging>\n  <modules><module>core</module></modules>\n"),
        "core/pom.xml": pom("core", dependency("com.example", "words", "1.0")),
        "core/src/main/resources/app.properties": "name=core\n",
        "core/src/main/java/core/Main.java": "package core;\n\npublic class Main {\n"
        '    public static void main(String[] arguments) {\n        System.out.println("core");\n    }\n}\n',
    },
    setup="mvn -q -B -DskipTests clean package; rm -rf core/target",
    cases=[
        case("mvn -q clean verify -DskipTests", "build", check="java -cp core/target/core-1.0.jar core.Main"),
        case(
            "mvn -B -pl core compile",
            "install",
            "build",
            before="sed -i '/>words</s/1.0/1.1/' core/pom.xml",
            check="java -cp core/target/classes core.Main",
        ),
    ],
)

NATIVE = Project(
    "native",
    "make and cmake",
    files={
        ".gitignore": "/build\n/obj\n*.a\n",
        "twice.c": "int twice(int n) { return 2 * n; }\n",
        "main.c": "int twice(int);\nint main(void) { return twice(0); }\n",
        "Makefile": "libtwice.a: obj/twice.o\n\t$(AR) rcs $@ $^\n\nobj/%.o: %.c\n\tmkdir -p obj\n\t$(CC) -c -o $@ $<\n",
        "CMakeLists.txt": "cmake_minimum_required(VERSION 3.16)\nproject(native C)\nadd_library(twice SHARED twice.c)\n"
        "add_executable(native main.c)\ntarget_link_libraries(native twice)\n",
    },
    cases=[
        case("make", "build"),
        case(
            "mkdir -p build && cd build && cmake -DCMAKE_BUILD_TYPE=Release .. && make", "build", check="build/native"
        ),
        case("cmake --build build --clean-first -j2", "build", check="build/native"),
    ],
)

PROJECTS = [CARGO, GO, MAVEN, NATIVE]
