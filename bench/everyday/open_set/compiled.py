"""Compiled languages: cargo, Go, Maven, make and cmake."""

from bench.everyday.cases import Project, case
from bench.everyday.manifests import JUNIT, dependency, pom

CARGO = Project(
    "cargo-app",
    "cargo",
    files={
        ".gitignore": "/target\n",
        "Cargo.toml": '[package]\nname = "shop"\nversion = "0.1.0"\nedition = "2021"\n\n'
        '[dependencies]\ntinypad = "0.1"\n',
        "src/main.rs": 'fn main() { println!("{}",tinypad::VERSION); }\n\n'
        "#[test]\nfn has_a_version() { assert!(!tinypad::VERSION.is_empty()); }\n",
    },
    cases=[
        case("cargo fetch", "install").then("cargo build --offline", "build"),
        case("cargo build", "build", check="target/debug/shop"),
        case("cargo test", "build"),
        case("cargo fmt", "edit paths=src/**"),
        case("cargo add tinygen", "install").then("cargo run -q", "install", "build", stdout=True),
        case("cargo update -p tinypad --precise 0.1.0", "install"),
        case("cargo clean", "build"),
    ],
)

GO = Project(
    "go-app",
    "Go",
    files={
        ".gitignore": "/bin\n",
        "go.mod": "module acme.example/shop\n\ngo 1.19\n",
        "main.go": 'package main\n\nimport (\n"fmt"\n\n"example.com/pad"\n)\n\n'
        "func main() { fmt.Println( pad.Version ) }\n",
        "main_test.go": 'package main\n\nimport "testing"\n\nfunc TestMainRuns(t *testing.T) { main() }\n',
    },
    cases=[
        case("go mod tidy", "install").then("go run .", "build", stdout=True),
        case("go build -o bin/shop .", "build", check="bin/shop"),
        case("go test ./...", "build"),
        case("gofmt -w .", "edit paths=**"),
        case("go get example.com/pad@v1.0.0", "install"),
        case("go mod vendor", "install", check="go run ."),
    ],
)

_APP = """package shop;

public class App {
    static String words() throws Exception {
        return new String(App.class.getResourceAsStream("/words.txt").readAllBytes());
    }

    public static void main(String[] arguments) {
        System.out.println("shop");
    }
}
"""
_APP_TEST = """package shop;

public class AppTest {
    @org.junit.Test
    public void findsTheWords() throws Exception {
        org.junit.Assert.assertEquals("1.0", App.words());
    }
}
"""
MAVEN = Project(
    "maven-app",
    "Maven",
    files={
        ".gitignore": "target/\n",
        "pom.xml": pom("shop", dependency("com.example", "words", "1.0") + JUNIT),
        "src/main/java/shop/App.java": _APP,
        "src/test/java/shop/AppTest.java": _APP_TEST,
    },
    cases=[
        # The first build downloads the plugins and the dependencies.
        case("mvn -B package", "install", "build", check="java -cp target/shop-1.0.jar shop.App"),
        case("mvn -q test", "build"),
        case("mvn -o -q compile", "build", before="rm -rf target", check="java -cp target/classes shop.App"),
        case("mvn clean", "install", "build"),
    ],
)

_C = {
    "src/main.c": '#include <stdio.h>\nint sum(int, int);\nint main(void) { printf("%d\\n", sum(1, 2)); }\n',
    "src/sum.c": "int sum(int a, int b) { return a + b; }\n",
}
MAKE = Project(
    "make-app",
    "make and cmake",
    files={
        **_C,
        ".gitignore": "*.o\n*.d\n/shop\n",
        "Makefile": """CFLAGS = -O1 -MMD

shop: src/main.o src/sum.o
\t$(CC) -o $@ $^

test: shop
\ttest "$$(./shop)" = 3

clean:
\trm -f shop src/*.o src/*.d
""",
    },
    cases=[
        case("make -j2", "build", check="./shop"),
        case("make test", "build", stdout=True, before="echo '/* Adds. */' >> src/sum.c"),
        case("make clean", "build"),
    ],
)

CMAKE = Project(
    "cmake-app",
    "make and cmake",
    files={
        **_C,
        ".gitignore": "/build\n",
        "CMakeLists.txt": """cmake_minimum_required(VERSION 3.16)
project(shop C)
add_library(sum src/sum.c)
add_executable(shop src/main.c)
target_link_libraries(shop sum)
enable_testing()
add_test(NAME runs COMMAND shop)
""",
    },
    cases=[
        case("cmake -S . -B build", "build", check="cmake --build build >&2; build/shop"),
        case("cmake --build build && ctest --test-dir build", "build", check="build/shop"),
    ],
)

PROJECTS = [CARGO, GO, MAVEN, MAKE, CMAKE]
