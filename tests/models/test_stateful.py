import machine

TestMachine = machine.Machine.TestCase
TestMachine.settings = machine.running(15)
